"""Projects two vocabularies onto the tokens that they share, so that two models' predictions can be compared."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from nemo_rl.data.chat.alignment import SPECIAL, token_bytes
from nemo_rl.errors import UserError


@dataclass(frozen=True)
class Projection:
    """Maps the student's and the teacher's token ids to shared classes, for cross-tokenizer distillation.

    A class is a token that both vocabularies have, together with the tokens of either side that begin with it. Class 0
    holds the tokens with no counterpart. `student` and `teacher` are int64 arrays of shape [vocabulary size], and
    `digest` is a hash of the two vocabularies.
    """

    student: np.ndarray
    teacher: np.ndarray
    digest: str

    @classmethod
    def build(cls, student: Any, teacher: Any) -> Self:
        """Build the projection from the student's and the teacher's tokenizers."""
        ours, theirs = token_bytes(student), token_bytes(teacher)
        shared = {piece: number for number, piece in enumerate(sorted({b""} | (set(ours) & set(theirs))))}
        shorter = _first_tokens(set(ours) - shared.keys(), teacher, theirs)
        shorter |= _first_tokens(set(theirs) - shared.keys(), student, ours)

        def class_of(piece: bytes) -> int:
            while piece not in shared:
                piece = shorter.get(piece, piece[:-1])
            return shared[piece]

        classes = [np.array([class_of(piece) for piece in side]) for side in (ours, theirs)]
        return cls(classes[0], classes[1], _digest(ours, theirs))

    @classmethod
    def load(cls, path: str, key: str, student: Any, teacher: Any) -> Self:
        """Read a file that `save` wrote, and check that it was built for these two tokenizers."""
        fix = f"build one with tools/build_projection.py, or override with {key}=null to have it built at the start"
        try:
            with safe_open(Path(path).expanduser(), "numpy") as file:
                found = cls(file.get_tensor("student"), file.get_tensor("teacher"), file.metadata()["vocabularies"])
        except (OSError, SafetensorError, KeyError, TypeError) as error:
            raise UserError(f"{key}={path} cannot be read as a projection ({error}); {fix}") from error
        pieces = token_bytes(student), token_bytes(teacher)
        if found.digest != _digest(*pieces):
            raise UserError(f"{key}={path} was built for other tokenizers; {fix}")
        for classes, side in zip((found.student, found.teacher), pieces, strict=True):
            if (classes.shape, classes.dtype) != ((len(side),), np.int64) or (classes >> 31).any():
                raise UserError(f"{key}={path} needs an int64 class from 0 to 2³¹ − 1 for each token; {fix}")
        return found

    def save(self, path: Path) -> None:
        path.write_bytes(save({"student": self.student, "teacher": self.teacher}, {"vocabularies": self.digest}))


def _first_tokens(unshared: set[bytes], other: Any, pieces: list[bytes]) -> dict[bytes, bytes]:
    """Map each token that the `other` tokenizer lacks to the first of the `pieces` that it would split it into."""
    found = {piece: b"" for piece in unshared if piece.startswith(SPECIAL)}
    plain = list(unshared - found.keys())
    written = other([piece.decode(errors="ignore") for piece in plain], add_special_tokens=False) if plain else {}
    for piece, ids in zip(plain, written.get("input_ids", ()), strict=True):
        if ids and piece.startswith(pieces[ids[0]]):  # not so where it adds a space, or a character is cut
            found[piece] = pieces[ids[0]]
    return found


def _digest(student: list[bytes], teacher: list[bytes]) -> str:
    return hashlib.sha256(repr((student, teacher)).encode()).hexdigest()
