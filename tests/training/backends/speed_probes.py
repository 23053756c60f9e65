"""Patches for Megatron's workers, each in force from `workers.create(…)` until its `close` is called."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from nemo_rl.kernels import compiling
from nemo_rl.training.backends.megatron.library import import_megatron
from nemo_rl.training.compiled import trial
from nemo_rl.training.compiled.flex_attention import FlexAttender
from nemo_rl.training.heads import fused
from tests.training import fast


def _wrap(stack, owner, name, wrapper):
    real = getattr(owner, name)
    stack.enter_context(mock.patch.object(owner, name, lambda *args, **kwargs: wrapper(real, *args, **kwargs)))


class SlowNetwork(ExitStack):
    """Buckets are small, and the weights of one that is being gathered are NaN until somebody waits for it.

    `events` has `L` for a layer's forward pass, `g` for such a wait, `r` for a reduction that starts within a backward
    pass, and `R` for one that starts after it.
    """

    def __init__(self, rank):
        super().__init__()
        import_megatron(rank.device)
        from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as Bucket
        from megatron.core.transformer import TransformerLayer

        from nemo_rl.training.backends.megatron import optimizer

        self._events = events = []

        def gather(real, bucket, **options):
            real(bucket, **options)
            if bucket.param_gather_handle is not None:
                bucket.param_gather_handle.wait()
                weights = bucket.buckets[0].param_data
                gathered = weights.clone()
                weights.fill_(torch.nan)
                bucket.param_gather_handle = SimpleNamespace(wait=lambda: (weights.copy_(gathered), events.append("g")))

        def reduce(real, bucket, **options):
            if bucket.grad_reduce_handle is None:
                events.append("R" if torch._C._current_graph_task_id() < 0 else "r")
            real(bucket, **options)

        small = partial(optimizer.DistributedDataParallelConfig, bucket_size=500)
        self.enter_context(mock.patch.object(optimizer, "DistributedDataParallelConfig", small))
        _wrap(self, Bucket, "start_param_sync", gather)
        _wrap(self, Bucket, "start_grad_sync", reduce)
        _wrap(self, TransformerLayer, "forward", lambda real, *args, **kw: events.append("L") or real(*args, **kw))

    def events(self):
        """Those since the last call."""
        text = "".join(self._events)
        self._events.clear()
        return text


class AsOnCuda(fast.OnCpu):
    """Megatron takes the paths that need CUDA but not Transformer Engine, and `taken` names those that it has run."""

    def __init__(self, rank):
        import_megatron(rank.device)
        super().__init__()
        from megatron.core.transformer import mlp
        from megatron.core.transformer.moe.shared_experts import SharedExpertMLP

        from nemo_rl.training.backends.megatron import layers

        self._taken = Counter()

        def compiled(real, function):
            return torch.compiler.set_stance("default")(real(function))  # a CPU's Megatron compiles nothing

        _wrap(self, compiling, "_compiled", compiled)
        self.enter_context(mock.patch.object(trial, "SMALLEST_HEAD", 8))  # only Triton has that limit
        self.enter_context(mock.patch.object(torch.cuda, "current_stream", lambda *_: mock.Mock()))
        for name, owner, attribute in [
            ("flex attention", FlexAttender, "attend"),
            ("fused head", fused, "token_logprobs"),
            ("rope", layers, "fused_rotation"),
            ("activation", mlp, "bias_swiglu_impl"),
            ("activation", mlp, "weighted_bias_swiglu_impl"),
            ("activation", mlp, "bias_geglu_impl"),
            ("shared experts", SharedExpertMLP, "get_output"),
        ]:
            _wrap(self, owner, attribute, partial(self._count, name))

    def _count(self, name, real, *args, **kwargs):
        self._taken[name] += 1
        return real(*args, **kwargs)

    def taken(self):
        """Those since the last call."""
        taken, self._taken = set(self._taken), Counter()
        return taken


class GroupedLinear(torch.nn.Module):
    """Has the parameters and the interface of Megatron's wrapper of Transformer Engine's grouped product."""

    def __init__(self, count, inputs, outputs, *, config, bias, skip_bias_add, **_):
        super().__init__()
        self._count, self._bias, self._skips = count, bias, skip_bias_add
        for name, shape in ({"weight": (outputs, inputs)} | ({"bias": (outputs,)} if bias else {})).items():
            for index in range(count):
                self.register_parameter(f"{name}{index}", torch.nn.Parameter(torch.empty(shape)))
        for parameter in self.parameters():
            parameter.allreduce = config.expert_model_parallel_size == config.tensor_model_parallel_size == 1

    def forward(self, hidden, counts):
        biases = [getattr(self, f"bias{at}", None) for at in range(self._count)]
        parts = [
            torch.nn.functional.linear(part, getattr(self, f"weight{at}"), None if self._skips else biases[at])
            for at, part in enumerate(hidden.split(counts))
        ]
        return torch.cat(parts), biases if self._bias and self._skips else None


class WithGroupedExperts(AsOnCuda):
    """The experts are those that Megatron builds with Transformer Engine, around a stand-in for its grouped product."""

    def __init__(self, rank):
        super().__init__(rank)
        from megatron.core.models.backends import LocalSpecProvider
        from megatron.core.transformer.moe import experts

        from nemo_rl.training.backends.megatron import fusions

        def obstacles(real, provider, *args):
            with mock.patch.object(provider, "transformer_impl", "transformer_engine"):
                return real(provider, *args) | {"moe_permute_fusion": "it needs Transformer Engine's kernels"}

        def modules(real, backend, grouped):
            linears = experts.GroupedMLPSubmodules(GroupedLinear, GroupedLinear)
            return partial(experts.TEGroupedMLP, submodules=linears) if grouped else real(backend, grouped)

        _wrap(self, fusions, "_obstacles", obstacles)
        _wrap(self, LocalSpecProvider, "grouped_mlp_modules", modules)
        for name in ("bias_swiglu", "bias_quick_geglu", "squared_relu"):
            _wrap(self, experts, f"weighted_{name}_impl", partial(self._count, f"grouped {name}"))


def with_sizes(rank, spec):
    """A worker that counts the fp32 values in Megatron's own optimizer: its state, and any masters of bf16 weights."""
    from nemo_rl.training.registry import MEGATRON

    worker = MEGATRON.worker(rank, spec)

    def on_device():
        state = [
            value for part in worker.optimizer._parts for own in part.optimizer.state.values() for value in own.values()
        ]
        masters = [getattr(parameter, "main_param", None) for parameter in worker.module.parameters()]
        return sum(x.numel() for x in state + masters if x is not None and x.dim() and x.dtype == torch.float32)

    worker.on_device = on_device
    return worker
