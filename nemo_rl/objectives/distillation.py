"""Distillation losses on a teacher's top-k, with one vocabulary (Agarwal et al., 2024, "GKD") or across tokenizers.

Across tokenizers, each token of either vocabulary is mapped to a class, and the models are compared on the classes.

A batch for these losses has two more fields. `teacher_index` [samples] is each sample's index in the batch that the
teachers ran on. `teacher_positions` [tokens, teachers] is the position at which each teacher predicts the same text, or
0 if it has none.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nemo_rl.batch import Batch, to_device
from nemo_rl.config.schema.distillation import CrossTokenizerLossConfig, DistillationLossConfig
from nemo_rl.objectives.interface import DistributionHead, Loss, LossOutput, Prediction, Sum
from nemo_rl.objectives.policy_gradient import sampler_errors

LOG_ZERO = -100.0
"""The teacher's log-prob outside its top-k under `zero_outside_topk`, where −∞ would make the reverse KL infinite."""

type Part = Callable[[], dict[str, Tensor]]
"""Fetches one teacher rank's share of a sample: its `positions`, and the head's outputs at those."""


@dataclass(frozen=True)
class TopK(DistributionHead):
    """The head that a teacher runs. It outputs the [tokens, k] `ids` of the likeliest tokens and their `logprobs`.

    Only ids less than `below` are candidates. Given [vocabulary] `classes`, the ids are those tokens' classes, with 0
    in place of a repeated class, and the log-probs are those of `Prediction.class_logprobs`.
    """

    k: int
    below: int
    temperature: float = 1.0
    classes: Tensor | None = None
    stays_sharded = True

    def read(self, prediction: Prediction, targets: Tensor, rows: slice) -> dict[str, Tensor]:
        ids = prediction.likeliest(self.k, self.below)
        if self.classes is None:
            return {"ids": ids.int(), "logprobs": prediction.logprobs(ids, self.temperature)}
        ids = to_device(self.classes, ids.device)[ids].sort().values
        ids[:, 1:].masked_fill_(ids[:, 1:] == ids[:, :-1], 0)
        return {"ids": ids.int(), "logprobs": prediction.class_logprobs(self.classes, ids, self.temperature)}


@dataclass(frozen=True)
class TeacherOutputs:
    """One teacher's outputs for a batch, which stay on its workers.

    `parts` has the handles to each sample's outputs of `head`. Across tokenizers, `classes` has the class of each token
    in the student's vocabulary.
    """

    head: TopK
    parts: Sequence[Sequence[Part]]
    classes: Tensor | None = None

    def at(self, batch: Batch, tokens: Tensor, teacher: int) -> tuple[Tensor, Tensor, Tensor]:
        """Fetch, for `tokens` of the batch, whether the teacher has a prediction there, its ids and its log-probs."""
        samples = positions = tokens
        if len(tokens):  # a dummy micro-batch has no trained tokens, and lacks these fields
            samples = batch.per_token(batch.samples["teacher_index"])[tokens]
            positions = batch.tokens["teacher_positions"][tokens, teacher]
        ids = torch.zeros(len(tokens), self.head.k, dtype=torch.int)
        logprobs = torch.zeros(len(tokens), self.head.k + (self.classes is not None))
        for sample in samples.unique().tolist():
            for part in (fetch() for fetch in self.parts[sample]):
                rows = ((samples == sample) & torch.isin(positions, part["positions"])).nonzero().squeeze(1)
                theirs = torch.searchsorted(part["positions"], positions[rows])
                ids[rows], logprobs[rows] = part["ids"][theirs], part["logprobs"][theirs]
        return positions > 0, ids, logprobs


@dataclass(frozen=True, kw_only=True)
class _StudentHead(DistributionHead):
    """A head that compares the student with its teachers. `_fetched` holds each one's `TeacherOutputs.at`."""

    teachers: Sequence[TeacherOutputs]
    _fetched: Sequence[tuple[Tensor, Tensor, Tensor]] = ()
    plans_on_host = True

    def at(self, batch: Batch, tokens: Tensor) -> Self:
        return replace(self, _fetched=[own.at(batch, tokens, index) for index, own in enumerate(self.teachers)])


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)


@dataclass(frozen=True, kw_only=True)
class _SameVocabularyHead(_StudentHead):
    temperature: float
    zero_outside_topk: bool

    def read(self, prediction: Prediction, targets: Tensor, rows: slice) -> dict[str, Tensor]:
        _, ids, teacher = (to_device(field[rows], targets.device) for field in self._fetched[0])
        both = prediction.logprobs(torch.cat([targets[:, None], ids], 1), self.temperature)
        teacher, student = teacher.log_softmax(1), both[:, 1:]
        if self.zero_outside_topk:
            outside = LOG_ZERO * (1 - student.exp().sum(1))
            reverse = -prediction.entropy(self.temperature) - (student.exp() * teacher).sum(1) - outside
        else:
            student = student.log_softmax(1)
            reverse = _kl(student, teacher)
        return {"logprobs": both[:, 0], "forward_kl": _kl(teacher, student), "reverse_kl": reverse}


class DistillationLoss(Loss):
    """The forward, reverse or mixed KL between student and teacher on the teacher's top-k, per trained token."""

    def __init__(self, config: DistillationLossConfig, teacher: TeacherOutputs, temperature: float = 1.0) -> None:
        self.head = _SameVocabularyHead(
            teachers=[teacher], temperature=temperature, zero_outside_topk=config.zero_outside_topk
        )
        self._forward = {"forward": 1.0, "reverse": 0.0, "mixed": config.mixed_kl_weight}[config.kl_type]

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        metrics = {name: Sum.over_tokens(outputs[name], batch) for name in ("forward_kl", "reverse_kl")}
        if "generation_logprobs" in batch.tokens:
            metrics |= sampler_errors(outputs["logprobs"], batch)
        mixed = self._forward * outputs["forward_kl"] + (1 - self._forward) * outputs["reverse_kl"]
        return LossOutput([Sum.over_tokens(mixed, batch)], metrics)


@dataclass(frozen=True, kw_only=True)
class _CrossTokenizerHead(_StudentHead):
    config: CrossTokenizerLossConfig

    def read(self, prediction: Prediction, targets: Tensor, rows: slice) -> dict[str, Tensor]:
        outputs, temperature = {"logprobs": prediction.logprobs(targets[:, None], 1.0)[:, 0]}, self.config.temperature
        for index, (own, fetched) in enumerate(zip(self.teachers, self._fetched, strict=True)):
            assert own.classes is not None
            aligned, ids, teacher = (to_device(field[rows], targets.device) for field in fetched)
            student = prediction.class_logprobs(own.classes, ids.long(), temperature)
            kl = _kl(student, teacher) if self.config.reverse_kl else _kl(teacher, student)
            outputs[f"kl/{index}"] = kl.where(aligned, 0) * temperature**2  # Hinton et al., 2015
        return outputs


class CrossTokenizerLoss(Loss):
    """A weighted sum of the KLs to teachers with other tokenizers, plus the student's negative log-likelihood.

    Each KL is taken over the teacher's top-k classes and one more class for all the rest. Both terms are averaged over
    the student's trained tokens. A token that is not aligned with one of the teacher's has a KL of 0.
    """

    def __init__(
        self, config: CrossTokenizerLossConfig, teachers: Sequence[TeacherOutputs], weights: Sequence[float]
    ) -> None:
        self.head = _CrossTokenizerHead(teachers=teachers, config=config)
        self._weights = weights
        self.kl_weight, self.ce_weight = config.kl_loss_weight, config.ce_loss_scale

    def __call__(self, outputs: dict[str, Tensor], batch: Batch) -> LossOutput:
        kls = [outputs[f"kl/{index}"] for index in range(len(self._weights))]
        kl = torch.stack([weight * own for weight, own in zip(self._weights, kls, strict=True)]).sum(0)
        aligned = (batch.tokens["teacher_positions"] > 0).float().mean(1)
        metrics = {"kl_loss": kl, "ce_loss": -outputs["logprobs"], "aligned_share": aligned}
        if len(kls) > 1:
            metrics |= {f"kl_loss/teacher_{index}": own for index, own in enumerate(kls)}
        total = self.kl_weight * kl + self.ce_weight * metrics["ce_loss"]
        sums = {name: Sum.over_tokens(own, batch) for name, own in metrics.items()}
        return LossOutput([Sum.over_tokens(total, batch)], sums)
