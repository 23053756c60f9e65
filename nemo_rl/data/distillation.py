"""Data for cross-tokenizer distillation, where each model reads a row with its own tokenizer and chat template."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.config.schema.recipe import CrossTokenizerRecipe
from nemo_rl.data.chat.alignment import align, token_bytes
from nemo_rl.data.chat.projection import Projection
from nemo_rl.data.dataset import Dataset
from nemo_rl.data.encoding import Encoder
from nemo_rl.data.examples import Conversation
from nemo_rl.data.loading import Splits
from nemo_rl.data.sources import Source


@dataclass
class DistillationExample(Conversation):
    """A conversation in the student's tokens, with the same conversation in each teacher's and their alignment."""

    teachers: list[Conversation] = field(default_factory=list)
    """Each teacher's tokens. Its `loss_mask` is true at those that are aligned with one of the student's."""
    positions: list[list[int]] = field(default_factory=list)
    """`positions[t][i]` is the index of teacher t's token that is aligned with the student's token i, or 0."""


@dataclass
class DistillationSplits(Splits):
    """The datasets for cross-tokenizer distillation, with each teacher's projection onto the shared vocabulary."""

    projections: list[Projection] = field(default_factory=list)


def with_teachers(
    splits: Splits, recipe: CrossTokenizerRecipe, student: Any, teachers: Sequence[Any]
) -> DistillationSplits:
    """Rebuild `splits` to give `DistillationExample` examples. `student` and `teachers` are the models' tokenizers."""
    models = {"policy": recipe.policy, **recipe.teacher_models}
    tokenizers = dict(zip(models, [student, *teachers], strict=True))
    encoders = {key: Encoder(recipe.data, models[key], tokenizers[key], "conversation", False) for key in models}
    pieces = {key: token_bytes(own) for key, own in tokenizers.items()}

    def read(key: str, source: Source, index: int) -> tuple[Conversation, list[int], list[bytes]]:
        example: Any = encoders[key].encode(source, index)
        trained = [at for at, on in enumerate(example.loss_mask) if on]
        return example, trained, [pieces[key][example.token_ids[at]] for at in trained]

    def encode(source: Source, index: int) -> DistillationExample:
        (example, trained, ours), *others = (read(key, source, index) for key in models)
        result = DistillationExample(**vars(example))
        for teacher, places, theirs in others:
            positions, teacher.loss_mask = [0] * len(example.token_ids), [False] * len(teacher.token_ids)
            for i, j in align(ours, theirs):
                if ours[i] == theirs[j] or not recipe.loss_fn.exact_token_match_only:
                    positions[trained[i]], teacher.loss_mask[places[j]] = places[j], True
            result.cut |= teacher.cut
            result.teachers.append(teacher)
            result.positions.append(positions)
        return result

    projections = [
        Projection.load(path, f"{key}.projection_matrix_path", student, tokenizers[key])
        if (path := teacher.projection_matrix_path)
        else Projection.build(student, tokenizers[key])
        for key, teacher in zip(recipe.teacher_models, recipe.teachers, strict=True)
    ]
    train = Dataset(splits.train.parts, encode)
    train.require_usable()
    validation = {name: Dataset(own.parts, encode) for name, own in splits.validation.items()}
    return DistillationSplits(**vars(splits) | {"train": train, "validation": validation}, projections=projections)
