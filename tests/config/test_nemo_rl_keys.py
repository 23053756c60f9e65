"""Every key of NeMo-RL's own configs, from a table of them that lies beside the public datasets."""

import csv
import json
import re

import pytest

from nemo_rl.config.loading import SCHEMAS
from nemo_rl.config.validation import RecipeValidator

# What five or more of those configs switch on and is refused. docs/nemo-rl-configs.md lists the same.
NOT_BUILT = re.compile(
    r"quant_|_quant|dequantize|is_mx|freeze_sound"  # quantisation, MXFP8, audio models
    r"|invalid_tool_call|malformed_thinking"  # NeMo Gym
    r"|generation\.backend=(megatron|dynamo)"
)
SWITCHED = ("megatron_cfg", "lora_cfg", "peft", "fp8_cfg", "checkpointing")


def problems_with(key, value):
    """Those of the command that takes the key best, with each section around it switched on."""
    top, *rest = names = key.split(".")
    found = []
    for command in [name for name, schema in SCHEMAS.items() if top in schema.model_fields] or ["grpo"]:
        model = {"model_name": "m", "precision": "bfloat16"}
        tree = (
            {"generation": model}
            if command == "eval"
            else {"policy": model, "grpo": {}}
            if command == "grpo"
            else {"policy": model}
        )
        tree |= {
            name: own
            for name, own in [("teacher", {**model}), ("teachers", [{**model}])]
            if name in SCHEMAS[command].model_fields
        }
        if engine := re.search(r"(sglang|trtllm)_", key):
            model["generation"] = {"backend": engine[1]}
        if top == "env":
            tree["data"] = {"env_name": rest[0]} if command == "eval" else {"default": {"env_name": rest[0]}}
        node = tree
        for name in names[:-1]:
            node = node.setdefault(name, {"enabled": True} if name in SWITCHED else {})
        node[names[-1]] = value
        RecipeValidator(tree, SCHEMAS[command], problems := {})
        if not problems:
            return []
        found.append(list(problems.values()))
    return min(found, key=lambda own: "known key" in own[0])


@pytest.mark.nightly
def test_every_key_has_a_class_and_what_five_configs_use_is_built(public_data):
    if not (table := public_data.parent / "nemo-rl-keys.tsv").is_file():
        pytest.skip(f"needs {table}")
    with table.open() as file:
        rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]
    unknown, refused = [], []
    for key, configs, usual, others, values in rows:
        value = {} if key == "env.nemo_gym" else "text"  # under `env`, only a mapping is an environment
        unknown += [problem for problem in problems_with(key, value) if "not a known key" in problem]
        # The table counts a key's other values together, so each of several might be the common one.
        common = [usual] * (int(configs) - int(others) >= 5) + values.split(" | ") * (int(others) >= 5)
        for text in common:
            if text != "<long>" and "${" not in text:
                refused += [own for own in problems_with(key, json.loads(text)) if re.search("not (built|supp)", own)]
    assert len(rows) > 1000 and not unknown
    assert not {own.split()[0] for own in refused if not NOT_BUILT.search(own.split()[0])}
