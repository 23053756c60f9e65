"""A fixed GRPO batch, and its loss as plain padded transformers computes it. Nothing here uses our model code."""

import random
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from nemo_rl.batch import Batch
from nemo_rl.config.schema.grpo import PolicyLossConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.schema.supervised import DPOConfig
from nemo_rl.objectives.interface import Loss, LossOutput, Sum, TokenLogprobs
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.objectives.preference import BradleyTerryLoss, DPOLoss
from nemo_rl.objectives.supervised import NLLLoss
from tests import tiny

TITAN = f"{Path(__file__).parents[2]}/examples/backends/titan.py:BACKEND"
KL, TEMPERATURE, CLIP, BETA = 0.1, 0.8, 0.2, 0.3
# (prompt length, completion lengths): uneven, longer than the tiny models' window, and odd in all.
GROUPS = [(9, [5, 12, 1]), (3, [8, 2, 7, 4]), (14, [3]), (1, [10, 7])]


def policy_config(folder, **changes):
    return PolicyConfig.model_validate({"model_name": folder, "precision": "float32"} | changes)


def grpo_loss(kl=KL):
    return PolicyGradientLoss(PolicyLossConfig(reference_policy_kl_penalty=kl), TokenLogprobs(TEMPERATURE))


def sample_batch(groups=GROUPS, seed=0):
    draw = random.Random(seed)
    ids, masks, group = [], [], []
    for index, (prompt_length, lengths) in enumerate(groups):
        prompt = [draw.randrange(tiny.VOCABULARY) for _ in range(prompt_length)]
        for length in lengths:
            # The padding id and the last row of the vocabulary are trained on like any other.
            ids.append(
                prompt + [draw.choice([0, tiny.VOCABULARY - 1, *draw.sample(range(256), 6)]) for _ in range(length)]
            )
            masks.append([False] * prompt_length + [True] * length)
            group.append(index)
    return Batch.from_lists(ids, masks, group=group)


def with_trunk(batch, tokens=11):
    """Every sample after the same system prompt."""
    ids = [[*range(5, 5 + tokens), *row.tolist()] for row in batch.rows("token_ids")]
    masks = [[False] * tokens + row.tolist() for row in batch.rows("token_loss_mask")]
    return Batch.from_lists(ids, masks, group=batch.samples["group"].tolist())


def grpo_batch(model, groups=GROUPS, seed=0):
    """Old and reference log-probs lie around the model's own, so that some tokens are clipped and some are not."""
    batch = sample_batch(groups, seed)
    noise = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        own = logprobs(model, batch, TEMPERATURE)
    for name in ("generation_logprobs", "prev_logprobs", "reference_logprobs"):
        batch.tokens[name] = (own + 0.2 * torch.randn(len(own), generator=noise)) * batch.mask
    batch.samples["advantages"] = torch.randn(len(batch), generator=noise)
    return batch


def padded(batch):
    ids = torch.nn.utils.rnn.pad_sequence(batch.rows("token_ids"), batch_first=True)
    return ids, torch.arange(ids.shape[1]) < batch.lengths[:, None]


def logprobs(model, batch, temperature=1.0):
    ids, real = padded(batch)
    logits = model(input_ids=ids, attention_mask=real.long(), use_cache=False).logits.float() / temperature
    picked = logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
    return torch.nn.functional.pad(picked, (1, 0))[real] * batch.mask


def loss(model, batch, kl=KL):
    current = logprobs(model, batch, TEMPERATURE)
    advantages = batch.samples["advantages"].repeat_interleave(batch.lengths)
    ratio = (current - batch.tokens["prev_logprobs"]).exp()
    surrogate = -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    gap = batch.tokens["reference_logprobs"] - current
    k3 = (current - current.detach()).exp() * (gap.exp() - gap - 1)
    return (surrogate + kl * k3)[batch.mask].mean()


def gradients(model, value):
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(named, torch.autograd.grad(value, list(named.values())), strict=True))


def gathered(trainer, kind):
    return {name: tensor for bucket in trainer.tensors(kind) for name, tensor in bucket.items()}


@torch.no_grad()
def worst_error(ours, expected):
    """The largest difference of a tensor, as a share of that tensor's norm, and the tensor's name."""
    assert ours.keys() == expected.keys()
    return max(
        (float((ours[name] - value).norm() / value.norm().clamp(min=1e-30)), name) for name, value in expected.items()
    )


def pair_batch(model):
    """Pairs of uneven length, chosen first, with reference log-probs near the model's own."""
    batch = grpo_batch(model, [(9, [5, 12]), (3, [8, 2]), (14, [3, 4]), (1, [10, 7]), (6, [1, 1])])
    batch.samples["unit"] = batch.samples["group"]
    return batch


def _margin_loss(scores):
    return -torch.nn.functional.logsigmoid(scores[0::2] - scores[1::2]).mean()


def sft_loss(model, batch):
    return -logprobs(model, batch)[batch.mask].mean()


def dpo_loss(model, batch):
    ratios = (logprobs(model, batch) - batch.tokens["reference_logprobs"]).split(batch.lengths.tolist())
    return _margin_loss(BETA * torch.stack([ratio.sum() for ratio in ratios]))


def rm_loss(model, batch):
    ids, real = padded(batch)
    hidden = model.model(input_ids=ids, attention_mask=real.long()).last_hidden_state
    return _margin_loss(model.score(hidden[torch.arange(len(batch)), batch.lengths - 1])[:, 0])


def task(algorithm, model):
    """A batch, our loss for it, and the plain function that it must equal."""
    if algorithm == "grpo":
        return grpo_batch(model), grpo_loss(), loss
    if algorithm == "sft":
        return sample_batch(), NLLLoss(), sft_loss
    batch = pair_batch(model)
    if algorithm == "dpo":
        return batch, DPOLoss(DPOConfig(reference_policy_kl_penalty=BETA)), dpo_loss
    batch.mask.zero_()[batch.lengths.cumsum(0) - 1] = True
    return batch, BradleyTerryLoss(), rm_loss


def add_lora(model, masters, scale):
    """The paper's h = Wx + scale·BAx, on the layers for which `masters` has an adapter."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name == "score.weight")
    for name, value in masters.items():
        owner, _, side = name.rpartition(".")
        if side in ("lora_A", "lora_B"):
            model.get_submodule(owner).register_parameter(side, torch.nn.Parameter(value.clone()))
        if side == "lora_B":
            model.get_submodule(owner).register_forward_hook(
                lambda layer, inputs, output: output + scale * inputs[0] @ (layer.lora_B @ layer.lora_A).T
            )


def chat_ids(prompt, reply=None):
    messages = [{"role": "user", "content": prompt}, *([{"role": "assistant", "content": reply}] if reply else [])]
    return tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=not reply, return_tensors="pt")[
        "input_ids"
    ]


def completion_loss(model, rows):
    total = tokens = 0
    for row in rows:
        ids, start = chat_ids(row["prompt"], row["completion"]), chat_ids(row["prompt"]).shape[1]
        total += torch.nn.functional.cross_entropy(
            model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="sum"
        ).item()
        tokens += ids.shape[1] - start
    return total / tokens


def sgd(lr):
    return {"name": "torch.optim.SGD", "kwargs": {"lr": lr}}


class Given(Loss):
    """Each token's loss is its `given` value, and its gradient that of `weight` × its log-prob."""

    head = TokenLogprobs()

    def __init__(self, weight=1.0):
        self.weight = weight

    def __call__(self, outputs, batch):
        moving = self.weight * (outputs["logprobs"] - outputs["logprobs"].detach())
        total = (batch.tokens.get("given", 0) + moving)[batch.mask].sum()
        return LossOutput([Sum(total, "tokens")], {"again": Sum(total, "tokens")})


def assert_exports(trainer, original_folder, folder):
    """After a step, plain transformers gives the trainer's log-probs, from files with the original's keys."""
    batch = sample_batch()
    trainer.train(batch, NLLLoss())
    trainer.export(folder)
    exported, original = tiny.plain(folder), tiny.plain(original_folder)
    ours = trainer.infer(batch, TokenLogprobs())["logprobs"]
    torch.testing.assert_close(logprobs(exported, batch), ours, atol=2e-5, rtol=0)
    assert (logprobs(original, batch) - ours).abs().max() > 0.1
    assert len(list(exported.parameters())) == len(list(original.parameters()))  # so what was tied still is
    stored = {key for file in folder.glob("*.safetensors") for key in load_file(file)}
    assert stored == load_file(f"{original_folder}/model.safetensors").keys()


def scores(folder, batch):
    """A saved reward model's score at each sample's last token."""
    model, (ids, real) = AutoModelForSequenceClassification.from_pretrained(folder), padded(batch)
    hidden = model.model(input_ids=ids, attention_mask=real.long()).last_hidden_state
    return model.score(hidden[torch.arange(len(batch)), batch.lengths - 1])[:, 0]
