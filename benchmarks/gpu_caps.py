"""For `gpu.py`: two steps of each recipe for 12 or 24 GB, on a GPU of which no more than that is left free."""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import sides
from nemo_rl.cluster.quiet import silence_libraries

RECIPES = {
    f"{algorithm}-qwen3-8b-1n1g-{kind}": card
    for kind, card in {"qlora-12gb": "RTX 3060", "lora-24gb": "L4"}.items()
    for algorithm in ("sft", "dpo", "grpo")
}
"""Each recipe, with the card of its size that has the least usable memory."""
_TEMPLATE_TOKENS, _ROWS = 96, 32


def _rows(algorithm: str, gsm8k: list[dict[str, str]], tokenizer: Any, length: int) -> list[dict[str, Any]]:
    """Rows that nearly reach the recipe's length. In GRPO the samples do, since a random model does not stop."""
    if algorithm == "grpo":
        return [{"prompt": sides.turn("user", row["question"])} for row in gsm8k[:_ROWS]]
    ids = tokenizer("\n".join(row["answer"] for row in gsm8k[:500])).input_ids
    texts = [tokenizer.decode(ids[at : at + length - _TEMPLATE_TOKENS]) for at in range(_ROWS + 1)]
    keys = ("completion",) if algorithm == "sft" else ("chosen", "rejected")
    return [{"prompt": "Go on."} | dict(zip(keys, texts[at:], strict=False)) for at in range(_ROWS)]


def run(name: str, model: str, gsm8k: Path, gpu: bool) -> tuple[int, int]:
    """Train with the recipe on the random `model`, and return the peak and the cap in bytes. It raises if that fails.

    A ballast takes the rest of the device, so the run sizes itself as it would on the small card.
    """
    silence_libraries()
    import torch
    from transformers import AutoTokenizer

    import nemo_rl
    from nemo_rl.checks.gpus import find_gpu
    from nemo_rl.config.loading import load_recipe
    from nemo_rl.config.schema.recipe import RECIPES as SCHEMAS
    from nemo_rl.run.terminal import console

    algorithm, cap, console.quiet = name.partition("-")[0], find_gpu(RECIPES[name]).memory, True
    recipe = load_recipe(name, [], SCHEMAS[algorithm]).recipe
    tree, length = recipe.model_dump(mode="json", exclude_unset=True), recipe.policy.max_total_sequence_length
    tree["policy"]["model_name"] = model
    tree["policy"].get("tokenizer", {}).pop("name", None)
    tree[algorithm] |= {"max_num_steps": 2, "val_period": 0, "val_at_start": False, "val_at_end": False}
    tree["checkpointing"]["enabled"] = False
    if algorithm == "grpo":
        tree["env"] = {"math": {"reward_function": f"{sides.__file__}:random_rewards"}}
    else:
        tree["policy"]["train_global_batch_size"] = _ROWS // 2 if gpu else 1
    if not gpu:
        tree["policy"] |= {"max_total_sequence_length": (length := 192), "generation": {"max_new_tokens": 4}}
        tree[algorithm] |= {"num_prompts_per_step": 1} if algorithm == "grpo" else {}
    ballast = torch.empty(max(0, torch.cuda.mem_get_info()[1] - cap), dtype=torch.uint8, device="cuda") if gpu else None
    with tempfile.TemporaryDirectory() as folder:
        rows = _rows(algorithm, sides.read_jsonl(gsm8k), AutoTokenizer.from_pretrained(model), length)
        (file := Path(folder, "rows.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
        nemo_rl.train(tree | {"data": {"train": {"data_path": str(file)}}, "logger": {"log_dir": folder}})
    if ballast is None:
        return 0, cap
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved()
    return context + torch.cuda.max_memory_reserved() - ballast.nbytes, cap
