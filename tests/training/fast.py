"""Takes the trainer's CUDA paths on a CPU, as far as they can go there.

Dynamo and AOTAutograd trace the real code, and the graphs then run without Inductor. Flex attention runs as torch's
own dense reference, backward pass included, and the head's two Triton kernels as the plain functions below.
"""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn.attention import flex_attention

from nemo_rl.kernels import compiling
from nemo_rl.training import fast_paths
from nemo_rl.training.compiled import trial
from nemo_rl.training.heads import fused


def logits(raw, factor, softcap, temperature):
    scaled = raw.float() * factor
    return (softcap * (scaled / softcap).tanh() if softcap else scaled) / temperature


def statistics(raw, targets, *transform):
    x = logits(raw, *transform)
    hit = torch.arange(x.shape[1], device=x.device) == targets[:, None]
    return torch.stack([x.logsumexp(1), -(x.softmax(1) * x.log_softmax(1)).sum(1), (x * hit).sum(1)], 1)


def gradient_(raw, targets, rows, *transform):
    lse, entropy, of_logprob, of_entropy = rows[:, :, None].unbind(1)
    with torch.enable_grad():
        x = logits(wide := raw.detach().float().requires_grad_(), *transform)
    hit, probs = torch.arange(x.shape[1], device=x.device) == targets[:, None], (x.detach() - lse).exp()
    slope = of_logprob * (hit.float() - probs) - of_entropy * probs * (x.detach() - lse + entropy)
    return raw.copy_(torch.autograd.grad(x, wide, slope)[0])


def _any_device(query, key, value):
    pass


class OnCpu(ExitStack):
    """In force until it is closed. `workers.create(OnCpu)` makes one on each worker."""

    def __init__(self, rank=None, backend=None):
        super().__init__()
        self._graphs, self._calls, compile = [], 0, torch.compile
        traced = aot_autograd(fw_compiler=boxed_nop, partition_fn=min_cut_rematerialization_partition)

        def recording(graph, inputs, options):
            self._graphs.append(graph.print_readable(print_output=False))
            compiled = traced(graph, inputs)

            def counted(*args):
                self._calls += 1
                return compiled(*args)

            return counted

        for owner, name, value in [
            (fast_paths, "apply_on", lambda device: True),
            (fused, "_kernels", lambda: SimpleNamespace(statistics=statistics, gradient_=gradient_)),
            (flex_attention, "_validate_device", _any_device),
            (compiling, "keep_compiled_code", lambda: None),
            (
                torch,
                "compile",
                lambda *function, **options: compile(*function, **{"backend": backend or recording} | options),
            ),
            (trial, "_GROUPS", 1),
        ]:
            self.enter_context(mock.patch.object(owner, name, value))
        compiling._compiled.cache_clear()
        torch._dynamo.reset()
        self.callback(compiling._compiled.cache_clear)

    def calls(self):
        """How often a graph has been run."""
        return self._calls

    def graphs(self):
        """The text of each graph that has been compiled."""
        return list(self._graphs)
