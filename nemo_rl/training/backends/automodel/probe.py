"""Compares the trainer's forward pass with the model's own at the start, for model families that no test covers."""

from typing import Any

import torch

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.models import quirks
from nemo_rl.models.hook import ATTENTION
from nemo_rl.models.remote_code import has_own_code
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.training.forward import Forward
from nemo_rl.training.packed_sequence import PrefixTree
from nemo_rl.training.packing import MicroBatch

TESTED = {"llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "gemma2", "gemma3_text", "gemma4_text"}
TESTED |= {"qwen2_5_vl_text", "qwen3_vl_text"}
# The mean difference of log-probs that rounding explains.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}


@torch.no_grad()
def probe(model: Any, forward: Forward) -> None:
    """Raise a `UserError` if the log-probs differ, as when a model alters its logits in a way its config omits."""
    if quirks.text_config(model.config).model_type in TESTED and not has_own_code(model.config):
        return
    ids = torch.randint(10, 100, (2, 12), generator=torch.Generator().manual_seed(0))
    batch = Batch.from_lists(ids.tolist(), [[False] + [True] * 11] * 2)
    work = forward.prepare(MicroBatch(batch, [PrefixTree(1, 0), PrefixTree(1, 0)], [0, 1]))
    ours = forward(work, TokenLogprobs(), None)["logprobs"].view(2, 12)[:, 1:]

    config = quirks.text_config(model.config)
    hooked, ids = config._attn_implementation, ids.to(ours.device)
    config._attn_implementation = "eager" if hooked == ATTENTION else hooked
    logits = model(input_ids=ids, use_cache=False).logits
    config._attn_implementation = hooked
    own = logits[:, :-1].float().log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
    if (gap := float((ours - own).abs().mean())) > _TOLERANCE[forward.dtype]:
        raise UserError(
            f"`{model.config.model_type}` cannot be trained here: it treats its attention or logits in a way that the "
            f"trainer does not reproduce (log-probs differ by {gap:.2g}); choose another model"
        )
