"""Megatron's layout matrix: each case is measured against the Automodel back end on one worker."""

import functools
import tempfile
from pathlib import Path

import torch

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.metrics import values
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.training import layouts, oracle
from tests.training.layouts import LR, STEPS

TOLERANCE = 1e-4
TP, PP, CP = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}, {"context_parallel_size": 2}
SP, EP = TP | {"sequence_parallel": True}, {"expert_model_parallel_size": 2}
RECOMPUTED = {"activation_checkpointing": True}
# name: (workers, megatron_cfg)
LAYOUTS = {
    "one worker": (1, {}),
    "DP 2": (2, {}),
    "TP 2": (2, TP),
    "TP 2+SP": (2, SP),
    "PP 2": (2, PP),
    "CP 2": (2, CP),
    "TP×PP": (4, TP | PP),
    "PP 2, recomputed": (2, PP | RECOMPUTED),
    "DP×PP": (4, PP),
    "TP+SP×CP, recomputed": (4, SP | CP | RECOMPUTED),
    "EP 2": (2, EP),
    "DP 4, EP 2": (4, EP),
    "TP+SP×PP, EP 2": (4, SP | PP | EP),
}
DENSE = [name for name in LAYOUTS if "EP" not in name]
# One micro-batch for each rank, and several of uneven length.
PACKINGS = [{"train_mb_tokens": 2048}, {"train_mb_tokens": 31}]


class Case(layouts.Case):
    table = LAYOUTS

    @property
    def column(self):
        return f"{self.family} {self.algorithm}{'+lora' * self.lora}"


def matrix():
    algorithms, basic = ("sft", "dpo", "grpo"), DENSE[:7]
    cases = [Case(family, layout, name) for family in ("llama", "qwen3") for name in algorithms for layout in basic]
    cases += [Case("qwen3", layout) for layout in DENSE[7:]] + [Case("gemma3", layout) for layout in basic]
    cases += [Case("qwen3_moe", "EP 2", name) for name in algorithms[:2]]
    cases += [Case("qwen3_moe", layout) for layout in LAYOUTS if layout == "one worker" or "EP" in layout]
    for layout in ("one worker", "TP 2", "TP 2+SP", "PP 2, recomputed"):
        cases += [Case("qwen2", layout, "rm"), Case("gemma3", layout, "dpo", lora=True)]
    return sorted(cases, key=lambda case: case.workers)


def policy_of(folder, layout, lora=False, megatron_cfg=None, **changes):
    cfg = {"enabled": True, "peft": {"enabled": lora}} | LAYOUTS[layout][1] | (megatron_cfg or {})
    return oracle.policy_config(folder, megatron_cfg=cfg, **changes)


def _outcome(policy, algorithm, workers):
    """The first gradients, each step's metrics, and what the exported model makes of the batch."""
    policy.optimizer.kwargs["lr"] = LR
    trainer = build_trainer(policy, workers, scalar_head=algorithm == "rm", random_adapters=True)
    batch, loss, _ = oracle.task(algorithm, tiny.plain(policy.model_name))
    if algorithm in ("dpo", "grpo"):  # the back end's own reference, set off so that the KL term is not zero
        noise = 0.2 * torch.randn(len(batch.mask), generator=torch.Generator().manual_seed(1))
        batch.tokens["reference_logprobs"] = (
            trainer.reference().infer(batch, loss.head)["logprobs"] + noise * batch.mask
        )
    trainer.backward(batch, loss)
    gradients = oracle.gathered(trainer, "gradients")
    steps = [values(trainer.train(batch, loss)) for _ in range(STEPS)]
    names = ["loss", "grad_norm", *["kl_penalty"] * (algorithm == "grpo")]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        trainer.export(Path(folder))
        exported = oracle.scores(folder, batch) if algorithm == "rm" else oracle.logprobs(tiny.plain(folder), batch)
    return gradients, torch.tensor([[step[name] for name in names] for step in steps], dtype=torch.float64), exported


@functools.cache
def _automodel(folder, algorithm, lora):
    return _outcome(
        oracle.policy_config(folder, dtensor_cfg={"lora_cfg": {"enabled": lora}}), algorithm, LocalGroup("cpu")
    )


def measure(case, folder, workers):
    """The worst errors: of a gradient, with its name, and of a metric (relative) or an exported log-prob."""
    gradients, metrics, exported = _automodel(folder, case.algorithm, case.lora)
    errors, steps = [], []
    for packing in PACKINGS:
        ours = _outcome(policy_of(folder, case.layout, case.lora, sequence_packing=packing), case.algorithm, workers)
        errors.append(oracle.worst_error(ours[0], gradients))
        steps += [(ours[1] / metrics - 1).abs().max(), (ours[2] - exported).abs().max().double()]
    return *max(errors), float(torch.stack(steps).max())
