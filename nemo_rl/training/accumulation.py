"""`GradientSum`, one optimizer step's gradient, to which a batch can be added in parts as they arrive."""

from collections.abc import Callable, Iterable, Mapping

from nemo_rl.batch import Batch
from nemo_rl.cluster.interface import Remote
from nemo_rl.metrics import Mean, Metrics
from nemo_rl.objectives.interface import Denominator, Loss
from nemo_rl.training.sizing import Sizing

type Totals = dict[tuple[str, Denominator], float]
"""The sums of a loss and of its metrics, by name and denominator."""
type ForwardBackward = Callable[[Batch, dict[Denominator, int], bool], tuple[Totals, float]]
"""Given a batch, its divisors and whether it is the last, adds its gradient, and returns its sums and FLOPs."""
type Reduce = Callable[[int, float], None]
"""Reduces the gradient over the workers. It is told the tokens and the FLOPs that went into it."""


class GradientSum:
    """The gradient of a loss over all the batches that are added, as if they were one.

    The whole batch's counts are not known until its last part is. So every part is divided by the first part's counts,
    and `finish` rescales the sum. With several parts, the loss's terms must therefore have one denominator.
    """

    def __init__(
        self, loss: Loss, remote: Remote, sizing: Sizing, forward_backward: ForwardBackward, reduce: Reduce
    ) -> None:
        self._loss, self._remote, self._sizing = loss, remote, sizing
        self._forward_backward, self._reduce = forward_backward, reduce
        self._parts: list[Batch] = []
        self._counts: list[dict[Denominator, int]] = []
        self._results: list[tuple[Totals, float]] = []
        self._abandoned_passes: list[int] = []

    def add(self, batch: Batch, *, last: bool = False) -> None:
        """Run the forward and backward passes of a part. Knowing that it is the `last` lets the reduction overlap."""
        self._loss.check(batch)
        self._parts.append(batch)
        self._counts.append(self._loss.counts(batch))
        self._sizing.retrying(lambda: self._catch_up(last))

    def _catch_up(self, last: bool) -> None:
        """Compute the newest part, or all of them again if any pass has run out of memory since the first."""
        may_recover = len(self._abandoned_passes) <= 1  # several workers never do, and need not be asked again
        if may_recover and (abandoned := self._remote.call("abandoned_passes")) != self._abandoned_passes:
            self._abandoned_passes, self._results = abandoned, []
            self._remote.call("clear_gradients")
        for index in range(len(self._results), len(self._parts)):
            is_last = last and index == len(self._parts) - 1
            self._results.append(self._forward_backward(self._parts[index], self._counts[0], is_last))

    def finish(self) -> Metrics:
        """Leave the whole batch's gradient on the workers, and return `loss` and the loss's own metrics."""
        totals = added_up(sums for sums, _ in self._results)
        counts: dict[Denominator, int] = {per: sum(own[per] for own in self._counts) for per in self._counts[0]}
        self._reduce(sum(int(part.lengths.sum()) for part in self._parts), sum(flops for _, flops in self._results))
        if len(self._parts) > 1:
            (factor,) = (max(self._counts[0][per], 1) / max(counts[per], 1) for name, per in totals if name == "loss")
            self._remote.call("rescale_gradients", factor)
        return means(totals, counts)


def added_up(parts: Iterable[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for key, total in part.items():
            totals[key] = totals.get(key, 0) + total
    return totals


def means(totals: Totals, counts: Mapping[Denominator, int]) -> Metrics:
    """Divide sums by their counts.

    A loss may add up terms with different denominators. The first term's count then weighs it against other batches.
    """
    metrics: dict[str, Mean] = {}
    for (name, per), total in totals.items():
        mean = metrics.get(name, Mean(0.0, counts[per]))
        metrics[name] = Mean(mean.total + total / max(counts[per], 1) * mean.count, mean.count)
    return dict(metrics)
