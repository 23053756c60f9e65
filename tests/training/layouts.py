"""The layout matrix: each case is a model, an algorithm and a layout, measured against plain transformers."""

import itertools
from dataclasses import dataclass

import torch
from transformers import AutoModelForSequenceClassification

from nemo_rl.metrics import values
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.training import oracle

TOLERANCE = 1e-5
TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
SP = TP | {"sequence_parallel": True}
RING = {"context_parallel_size": 2, "context_parallel_attention": "ring"}
ULYSSES = {"context_parallel_size": 2, "context_parallel_attention": "ulysses"}
EP = {"expert_parallel_size": 2}
# name: (workers, dtensor_cfg)
LAYOUTS = {
    "one worker": (1, {}),
    "DP 2": (2, {}),
    "DP 2, offloaded, recomputed": (2, {"cpu_offload": True, "activation_checkpointing": True}),
    "TP 2": (2, TP),
    "TP 2+SP": (2, SP),
    "CP 2 ring": (2, RING),
    "CP 2 Ulysses": (2, ULYSSES),
    "PP 2": (2, PP),
    "EP 2": (2, EP),
    "CP 4 ring": (4, RING | {"context_parallel_size": 4}),
    "CP 4 Ulysses": (4, ULYSSES | {"context_parallel_size": 4}),
    "TP 4": (4, {"tensor_parallel_size": 4}),
    "HSDP 2×2": (4, {"dp_replicate_size": 2}),
    "DP×TP": (4, TP),
    "DP×CP": (4, RING),
    "DP×PP": (4, PP),
    "TP×CP": (4, TP | ULYSSES),
    "TP+SP×CP, recomputed": (4, SP | RING | {"activation_checkpointing": True}),
    "TP×PP": (4, TP | PP),
    "TP+SP×PP": (4, SP | PP),
    "CP×PP": (4, RING | PP),
    "DP 4, EP 2": (4, EP),
    "DP×TP, EP 2": (4, TP | EP),
    "TP+SP×CP, EP 4": (4, SP | RING | {"expert_parallel_size": 4}),
    "PP×EP": (4, PP | EP),
}
DENSE = [name for name in LAYOUTS if "EP" not in name]
ANY_MODEL = ["one worker", "DP 2", "DP 2, offloaded, recomputed", "TP 2", "CP 2 ring", "CP 2 Ulysses"]
# Four stages need a deeper model than the matrix has.
LAYOUTS["PP 4"] = (4, {"pipeline_parallel_size": 4})
STEPS, LR, RANK, ALPHA = 3, 1e-3, 4, 8


@dataclass(frozen=True)
class Case:
    family: str
    layout: str
    algorithm: str = "grpo"
    lora: bool = False
    share: bool = True
    table = LAYOUTS

    @property
    def workers(self):
        return self.table[self.layout][0]

    @property
    def column(self):
        return self.family if self.algorithm == "grpo" and not self.lora else f"{self.algorithm}{'+lora' * self.lora}"

    def __str__(self):
        return f"{self.family}-{self.algorithm}{'-lora' * self.lora}-{self.layout}{'-unshared' * (not self.share)}"


def matrix():
    families = dict.fromkeys(["llama", "qwen3", "gemma3"], DENSE) | dict.fromkeys(["qwen3_5", "gemma4"], ANY_MODEL)
    families["qwen3_moe"] = ANY_MODEL + [name for name in LAYOUTS if "EP" in name]
    cases = [
        Case(family, layout, share=share)
        for family, layouts in families.items()
        for layout, share in itertools.product(layouts, [True, False])
    ]
    others = [("qwen2", "sft", False), ("qwen3", "dpo", False), ("llama", "rm", False), ("gemma3", "grpo", True)]
    cases += [Case(family, layout, algorithm, lora) for family, algorithm, lora in others for layout in DENSE]
    others += [("qwen2", "sft", True), ("llama", "dpo", True), ("qwen3", "rm", True)]
    one_of_each = ["one worker", "DP 2", "TP 2+SP", "CP 2 ring", "PP 2"]
    cases += [Case(family, layout, algorithm, lora) for family, algorithm, lora in others[4:] for layout in one_of_each]
    return cases + [Case("qwen3_moe", "EP 2", algorithm, lora) for _, algorithm, lora in others]


def _oracle_model(folder, case, masters):
    """Plain transformers, with the trainer's values for the weights that no file holds."""
    if case.algorithm == "rm":
        model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, attn_implementation="eager")
        model.score.weight.data = masters["score.weight"].clone()
    else:
        model = tiny.plain(folder)
    if case.lora:
        oracle.add_lora(model, masters, ALPHA / RANK)
    return model.eval()


def measure(case, folder, workers):
    """The worst relative errors: of a gradient, with its name, and of the loss or gradient norm over three steps."""
    config = oracle.policy_config(
        folder,
        share_prefixes=case.share,
        sequence_packing={"train_mb_tokens": 31},
        logprob_chunk_size=7,
        optimizer={"kwargs": {"lr": LR}},
        dtensor_cfg=LAYOUTS[case.layout][1] | {"lora_cfg": {"enabled": case.lora, "dim": RANK, "alpha": ALPHA}},
    )
    trainer = build_trainer(config, workers, scalar_head=case.algorithm == "rm")
    model = _oracle_model(folder, case, oracle.gathered(trainer, "masters"))
    batch, loss, expected_loss = oracle.task(case.algorithm, tiny.plain(folder))

    def gradient_error():
        trainer.backward(batch, loss)
        expected = oracle.gradients(model, expected_loss(model, batch))
        return oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)

    errors, steps = [] if case.lora else [gradient_error()], []
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR)
    for step in range(STEPS):
        metrics = values(trainer.train(batch, loss))
        optimizer.zero_grad()
        (value := expected_loss(model, batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        steps.append(abs(metrics["loss"] / value.item() - 1))
        # After two AdamW steps, plain transformers' own norm for Gemma 4 differs by 1.6e-5 between fp32 and float64.
        if step == 0 or case.family != "gemma4":
            steps.append(abs(metrics["grad_norm"] / norm.item() - 1))
    if case.lora:  # B starts at zero, and with it the gradient of A
        model = _oracle_model(folder, case, oracle.gathered(trainer, "masters"))
        errors.append(gradient_error())
    return *max(errors), max(steps)
