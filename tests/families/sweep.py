"""Runs one family through SFT, GRPO, an export and each layout, and holds each result to plain transformers."""

import json
import traceback
from functools import cached_property, partial
from pathlib import Path

import torch

import nemo_rl
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.config.loading import ConfigError
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.generation.registry import build_generator
from nemo_rl.metrics import values
from nemo_rl.models.loading import load_config
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.run.terminal import console
from nemo_rl.training import layout
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.families import models
from tests.generation import harness
from tests.training import layouts, oracle

TOLERANCE = 1e-4
LAYOUTS = {
    "DP": {"activation_checkpointing": True},
    "TP": layouts.TP,
    "SP": layouts.SP,
    "CP ring": layouts.RING,
    "CP Ulysses": layouts.ULYSSES,
    "PP": layouts.PP,
    "EP": layouts.EP,
}
COLUMNS = ["SFT", "GRPO", "Export", *LAYOUTS]
GROUPS = [(7, [5, 10]), (2, [8])]
EQUAL, REFUSED, NO_EXPERTS, UNTESTED, FAILED = "equal", "refused", "no experts", "untested", "failed"


class Refused(Exception):
    """`check` gives this cause. A refusal that only the run makes is a failure."""


def sweep(family, folder, pair, columns=COLUMNS, **changes):
    """Return (outcome, its cause) for each column. `pair` runs the layouts, and `changes` go into the config."""
    try:
        trial = Trial(family, folder, changes)
    except Exception:
        return dict.fromkeys(columns, (UNTESTED, traceback.format_exc()))
    cases = {"SFT": trial.sft, "GRPO": trial.grpo, "Export": trial.export, "QLoRA": trial.qlora}
    cases |= {name: partial(trial.layout, cfg, pair) for name, cfg in LAYOUTS.items()}
    results = {}
    for column in columns:
        try:
            results[column] = cases[column]() or EQUAL, ""
        except Refused as error:
            results[column] = REFUSED, str(error).replace(str(trial.base), "MODEL")
        except Exception:
            results[column] = FAILED, traceback.format_exc()
    return results


class Trial:
    def __init__(self, family, folder, changes):
        self.family, self.folder, self.base = family, Path(folder), Path(folder, "base")
        models.save(family, self.base, changes)
        tiny.tokenizer().save_pretrained(self.folder / "tokenizer")
        self.model, self.problems = models.plain(family, self.base), {}
        self.settings = {
            "tokenizer": {"name": str(self.folder / "tokenizer")},
            "max_total_sequence_length": 64,
            "optimizer": oracle.sgd(0.1),
            "generation": {"max_new_tokens": 8},
        }

    def policy(self, **changes):
        return oracle.policy_config(str(self.base), **self.settings | changes)

    def check(self, algorithm):
        if algorithm not in self.problems:
            self.problems[algorithm] = self._problems(algorithm)
        if self.problems[algorithm]:
            raise Refused(self.problems[algorithm][0])

    def _problems(self, algorithm):
        (rows := self.folder / "rows.jsonl").write_text(json.dumps({"input": "1+1?", "output": "2"}) + "\n")
        recipe = {
            "policy": self.settings | {"model_name": str(self.base), "train_global_batch_size": 1},
            "data": {"train": {"data_path": str(rows)}},
            algorithm: {"num_prompts_per_step": 1} if algorithm == "grpo" else {"max_num_steps": 1},
        }
        (file := self.folder / "recipe.yaml").write_text(json.dumps(recipe))
        try:
            with console.capture():
                nemo_rl.check(file)
        except ConfigError as error:
            return error.problems
        return []

    @cached_property
    def trainer(self):
        return build_trainer(self.policy(), LocalGroup("cpu"))

    def expected(self, algorithm):
        """A batch, our loss, and the value and gradients that plain transformers gives."""
        batch = oracle.grpo_batch(self.model, GROUPS)
        ours, loss = (NLLLoss(), oracle.sft_loss) if algorithm == "sft" else (oracle.grpo_loss(), oracle.loss)
        self.model.zero_grad()
        (value := loss(self.model, batch)).backward()
        gradients = {name: own.grad for name, own in self.model.named_parameters() if own.grad is not None}
        return batch, ours, value.item(), gradients

    @cached_property
    def expected_of_grpo(self):
        return self.expected("grpo")

    def sft(self):
        self.check("sft")
        assert_step(self.trainer, *self.expected("sft"))

    def grpo(self):
        """The engine samples from the trainer's own model, and then from a copy that is refitted."""
        self.check("grpo")
        assert_step(self.trainer, *self.expected_of_grpo)
        # One sample in five ends at each token, so a group's rows leave at different steps.
        policy = self.policy(generation={"stop_token_ids": list(range(3, tiny.VOCABULARY, 5))})
        requests = [Request(harness.prompt(9), range(3), 6), Request(harness.prompt(2), [5], 3)]
        for weights in (self.trainer.weights(), Refit(self.trainer)):
            generator = build_generator(policy, self.trainer.workers, tiny.tokenizer())
            generator.load_weights(weights)
            error = harness.logprob_error(self.model, requests, generator.generate(requests, Sampling()))
            assert error < TOLERANCE, f"the engine's log-probs are off by {error:.2g}"

    def export(self):
        """After a step, the export loads whole as the class that the base was saved from, and has the new weights."""
        self.check("sft")
        trainer, batch = self.trainer, oracle.sample_batch(GROUPS)
        del self.trainer
        trainer.train(batch, NLLLoss())
        trainer.export(self.folder / "export")
        exported, report = models.published_class(self.family).from_pretrained(
            self.folder / "export",
            dtype=torch.float32,
            attn_implementation=models.attention(self.family),
            output_loading_info=True,
        )
        assert not report["missing_keys"], f"the export lacks {sorted(report['missing_keys'])[:3]}"
        ours = trainer.infer(batch, TokenLogprobs())["logprobs"]
        with torch.no_grad():
            error = (oracle.logprobs(exported.eval(), batch) - ours).abs().max()
            assert error < TOLERANCE, f"the export's log-probs are off by {error:.2g}"
            assert (oracle.logprobs(self.model, batch) - ours).abs().max() > 100 * TOLERANCE

    def qlora(self):
        """With layers in NF4 and embeddings in bf16, the trainer and the engine compute what the export does."""
        self.check("sft")
        adapters = {"lora_cfg": {"enabled": True, "base_precision": "nf4"}}
        policy, batch = self.policy(dtensor_cfg=adapters), oracle.sample_batch(GROUPS)
        file = self.base / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"dtype": "bfloat16"}))
        trainer = build_trainer(policy, LocalGroup("cpu"), random_adapters=True)
        trainer.train(batch, NLLLoss())
        trainer.export(self.folder / "merged")
        merged = models.plain(self.family, self.folder / "merged")
        with torch.no_grad():
            error = (oracle.logprobs(merged, batch) - trainer.infer(batch, TokenLogprobs())["logprobs"]).abs().max()
        assert error < TOLERANCE, f"the trainer's log-probs are off by {error:.2g}"
        self.check("grpo")
        generator, requests = (
            build_generator(policy, trainer.workers, tiny.tokenizer()),
            [Request(harness.prompt(9), range(2), 3)],
        )
        generator.load_weights(trainer.weights())
        error = harness.logprob_error(merged, requests, generator.generate(requests, Sampling()))
        assert error < TOLERANCE, f"the engine's log-probs are off by {error:.2g}"

    def layout(self, cfg, pair):
        policy = self.policy(dtensor_cfg=cfg, sequence_packing={"train_mb_tokens": 24 if cfg == layouts.PP else 64})
        self.check("sft")
        if cfg == layouts.EP and not any("expert" in name for name, _ in self.model.named_parameters()):
            return NO_EXPERTS
        if problems := layout.problems(policy, pair.size, load_config(policy), "cpu"):  # as `check` calls it
            raise Refused(problems[0])
        assert_step(build_trainer(policy, pair), *self.expected_of_grpo)


class Refit:
    """A trainer's weights, as an engine gets them from other workers."""

    model = None

    def __init__(self, trainer):
        self.buckets, self.offload = lambda workers: trainer.tensors("refit"), lambda keep_weights: None


def assert_step(trainer, batch, loss, value, gradients):
    """A gradient is measured against its own norm, unless it is all rounding, as that of a key's bias is."""
    error = abs(values(trainer.backward(batch, loss))["loss"] - value)
    assert error < TOLERANCE * max(abs(value), 0.1), f"the loss is off by {error:.2g}"
    ours, floor = oracle.gathered(trainer, "gradients"), 0.01 * max(own.norm() for own in gradients.values())
    for name in sorted({*ours, *gradients}):
        own, expected = (side.get(name, torch.zeros(())) for side in (ours, gradients))
        error = (own - expected).norm() / expected.norm().clamp(min=floor)
        assert error < TOLERANCE, f"the gradient of {name} is off by {error:.2g} of its size"
