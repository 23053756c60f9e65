"""Builds the projection of a student's and a teacher's vocabularies onto the tokens that they share."""

import argparse
import sys
from pathlib import Path

import numpy as np

from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.chat.projection import Projection
from nemo_rl.data.chat.tokenizer import load_tokenizer
from nemo_rl.errors import UserError


def _tokenizer(name: str, template: str) -> object:
    """Load a tokenizer with the recipe's chat template, which decides the token that ends a turn."""
    tokenizer = {"chat_template": None if template == "null" else template}
    return load_tokenizer(PolicyConfig.model_validate({"model_name": name, "tokenizer": tokenizer}))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for role in ("student", "teacher"):
        parser.add_argument(f"--{role}", required=True, help="a Hub name or a folder with a tokenizer")
        parser.add_argument(f"--{role}-chat-template", default="default", help="as the recipe has it: null, or a file")
    parser.add_argument("--output", required=True, type=Path, help="the file for teachers.N.projection_matrix_path")
    args = parser.parse_args(argv)
    try:
        student = _tokenizer(args.student, args.student_chat_template)
        teacher = _tokenizer(args.teacher, args.teacher_chat_template)
        projection = Projection.build(student, teacher)
        projection.save(args.output)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    print(f"Saved {np.count_nonzero(np.unique(projection.student)):,} classes to {args.output}")
    for role, classes in (("student", projection.student), ("teacher", projection.teacher)):
        print(f"  The {role} has {len(classes):,} tokens, of which {np.sum(classes == 0):,} are in no class")
    return 0


if __name__ == "__main__":
    sys.exit(main())
