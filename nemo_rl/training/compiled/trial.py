"""Tries flex attention against the plain attention at the start, on any back end.

A trial is one plain forward pass. Wherever that reaches an attention call, the fast path and the plain one are both run
to the side, on random values. A failure there leaves the back end's state alone, so the run can go on.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.batch import Batch
from nemo_rl.cluster import progress
from nemo_rl.kernels.attention.spec import AttentionSpec
from nemo_rl.kernels.proof import TOLERANCE, proves_itself
from nemo_rl.models import quirks
from nemo_rl.objectives.interface import TokenLogprobs, Values
from nemo_rl.parallel.dtensor import local
from nemo_rl.training.compiled.flex_attention import SMALLEST_HEAD, FlexAttender
from nemo_rl.training.fast_paths import all_agree
from nemo_rl.training.forward import DeviceMicroBatch, Forward
from nemo_rl.training.packed_sequence import PackedAttender, PrefixTree
from nemo_rl.training.packing import MicroBatch
from nemo_rl.training.spec import ModelSpec

# A prompt and its completions: short ones, where a wrong mask shows most, and one that fills whole blocks.
_PROMPT, _COMPLETIONS = 5, (1, 2, 3, 7, 12, 30, 60, 390)
# Inductor tunes its kernels for the first length that it sees, so the trial's sequence has about 2,000 tokens.
_GROUPS = 4

type Pairs = Iterator[tuple[Tensor, Tensor]]


def against_flex(spec: ModelSpec) -> str | None:
    """Return the reason why the model cannot use flex attention, or None if none is known."""
    if quirks.has_own_attention(spec.config) or not quirks.supports_packing(
        spec.config, spec.policy.megatron_cfg.enabled
    ):
        return "it needs its own attention"
    if quirks.head_size(spec.config) < SMALLEST_HEAD:
        return f"its heads are smaller than {SMALLEST_HEAD}"
    return None


def run_trial[T: "Trial"](kind: type[T], forward: Forward, spec: ModelSpec) -> T | None:
    """Run a trial on a made-up micro-batch, and return it if every rank has passed."""
    lengths = [_PROMPT + length for length in _COMPLETIONS] * _GROUPS
    batch = Batch.from_lists([[0] * length for length in lengths], [[False] * length for length in lengths])
    micro = MicroBatch(batch, [PrefixTree(len(_COMPLETIONS), _PROMPT)] * _GROUPS, [])
    trial = forward.padded_attender(kind, micro)
    trial.begin(forward, spec)
    work = DeviceMicroBatch(batch.to(forward.device), trial, batch)
    with torch.no_grad():
        received = forward.boundary(work).zero_() if forward.mesh.stage else None
        forward(work, Values() if spec.scalar_head else TokenLogprobs(), received)
    return trial if all_agree(trial.passed, forward.device) else None


class Trial(FlexAttender):
    """The attender of a trial's forward pass. It compares `FlexAttender`'s methods with `PackedAttender`'s."""

    def begin(self, forward: Forward, spec: ModelSpec) -> None:
        self._forward, self._spec, self.passed = forward, spec, True
        self._draw = torch.Generator(forward.device).manual_seed(0)
        self._gradients = [False] if spec.frozen else [True, False]

    def _prove(self, name: str, off: str, results: Callable[[], Pairs]) -> None:
        """Compare the pairs of `results`. TP and CP ranks agree on the verdict, so all stop at the same layer."""
        forward = self._forward
        if self.passed:
            self.passed = proves_itself(name, off, results, TOLERANCE[forward.dtype])
            for group in filter(None, (forward.mesh.tp, forward.mesh.cp)):
                self.passed = all_agree(self.passed, forward.device, group)
            progress.tick()

    def _random(self, like: Tensor, mean: float = 0.0, deviation: float = 1.0) -> Tensor:
        tensor = torch.empty_like(like, requires_grad=False)
        local(tensor).normal_(mean, deviation, generator=self._draw)
        return tensor

    def _compare(self, runs: list[Callable[[], Any]], inputs: list[Tensor]) -> Pairs:
        """Yield (fast, plain) pairs of the runs' outputs and, in grad mode, of the gradients of `inputs`."""
        fast, plain = (output[0] if isinstance(output := run(), tuple) else output for run in runs)
        yield fast, plain
        if torch.is_grad_enabled():
            slope = self._random(plain)
            yield from zip(*(_gradients(output, inputs, slope) for output in (fast, plain)), strict=True)


def _gradients(output: Tensor, inputs: list[Tensor], slope: Tensor) -> list[Tensor]:
    """Return the gradients of `inputs`. Vectors are joined, since one alone (a key's bias) may be all rounding."""
    grads = [local(grad) for grad in torch.autograd.grad(output, inputs, slope, materialize_grads=True)]
    vectors = [grad for grad in grads if grad.dim() == 1]
    return [grad for grad in grads if grad.dim() != 1] + ([torch.cat(vectors)] if vectors else [])


class AttentionTrial(Trial):
    """Tries flex attention alone, in layers that are not compiled."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec) -> Tensor:
        def results() -> Pairs:
            for gradient in self._gradients:
                inputs = [self._random(x).requires_grad_(gradient) for x in (query, key, value)]
                runs = [partial(kind.attend, self, *inputs, spec) for kind in (FlexAttender, PackedAttender)]
                with torch.set_grad_enabled(gradient):
                    pairs = list(self._compare([*runs], inputs))
                yield from pairs

        policy = self._spec.policy
        off = f"{policy.key('use_flex_attention')}=false"
        if policy.megatron_cfg.enabled:
            off = f"{policy.key('megatron_cfg')}.attention_backend=unfused"
        self._prove("the trainer's flex attention", off, results)
        return PackedAttender.attend(self, query, key, value, spec)

    def run_layer(self, layer: nn.Module, eager: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return eager(*args, **kwargs)
