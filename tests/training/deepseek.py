"""Tiny models with the features of DeepSeek-V3, Moonlight and GLM, and multi-token prediction as its paper has it."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy, rms_norm

from nemo_rl.metrics import values
from nemo_rl.objectives.interface import TokenLogprobs
from tests import tiny
from tests.training import oracle
from tests.training.megatron import TOLERANCE

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
EXPERTS = dict(n_routed_experts=8, num_experts_per_tok=3, moe_intermediate_size=16, routed_scaling_factor=2.5)
EXPERTS |= dict(first_k_dense_replace=1, n_group=1, topk_group=1, rms_norm_eps=1e-3, tie_word_embeddings=False)
LATENT = EXPERTS | dict(num_key_value_heads=4, q_lora_rank=20, kv_lora_rank=12, qk_rope_head_dim=8, head_dim=8)
LATENT |= dict(qk_nope_head_dim=6, v_head_dim=10)
MODELS = {
    "deepseek": LATENT
    | dict(model_type="deepseek_v3", n_group=4, topk_group=2)
    | dict(rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}),
    "moonlight": LATENT | dict(model_type="deepseek_v3", q_lora_rank=None, n_shared_experts=2),
    "glm-4.5": EXPERTS | dict(model_type="glm4_moe", attention_bias=True, use_qk_norm=True, n_shared_experts=2),
    "glm-4.7-flash": LATENT | dict(model_type="glm4_moe_lite", v_head_dim=14),
    # What the configs allow, though no published model has it.
    "unusual": LATENT
    | dict(model_type="deepseek_v3", v_head_dim=16, rope_interleave=False, norm_topk_prob=False)
    | dict(tie_word_embeddings=True, first_k_dense_replace=0),
}
LAYERS = tiny.COMMON["num_hidden_layers"]
SMALL = {"sequence_packing": {"train_mb_tokens": 31}}  # several micro-batches, of uneven length


def save(folder, name, mtp_layers=0):
    """Write a model whose routers have a bias, with its MTP layers stored as the published ones are."""
    settings = MODELS[name] | {"num_nextn_predict_layers": mtp_layers}
    tiny.save(
        deeper := Path(folder, "deeper"), name, **copy.deepcopy(settings) | {"num_hidden_layers": LAYERS + mtp_layers}
    )
    tiny.save(folder, name, **copy.deepcopy(settings))
    tensors, draw = load_file(deeper / "model.safetensors"), torch.Generator().manual_seed(1)
    size, embedding = tiny.COMMON["hidden_size"], tensors["model.embed_tokens.weight"]
    for key, tensor in tensors.items():
        if key.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.1, generator=draw)
    for index in range(LAYERS, LAYERS + mtp_layers):
        own = {norm: 1 + 0.1 * torch.randn(size, generator=draw) for norm in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj"] = 0.1 * torch.randn(size, 2 * size, generator=draw)
        own |= {"embed_tokens": embedding.clone(), "shared_head.head": tensors.get("lm_head.weight", embedding).clone()}
        tensors |= {f"model.layers.{index}.{key}.weight": tensor for key, tensor in own.items()}
    for place in (deeper, Path(folder)):
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    return str(folder)


class Predictor:
    """A model from `save` with its MTP layers, in plain transformers, which reads those as further decoder layers."""

    def __init__(self, folder, layers):
        self.model, self.count, stored = tiny.plain(folder), layers, load_file(f"{folder}/model.safetensors")
        self.layers = tiny.plain(f"{folder}/deeper").model.layers[LAYERS : LAYERS + layers]
        self.parameters = dict(self.model.named_parameters())
        for index, layer in enumerate(self.layers, LAYERS):
            self.parameters |= dict(layer.named_parameters(f"model.layers.{index}"))
            for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm"):
                name = f"model.layers.{index}.{part}.weight"
                self.parameters[name] = stored[name].clone().requires_grad_()

    def parts(self, at):
        """An MTP layer's `enorm`, `hnorm`, `eh_proj` and last norm, and the decoder layers between those."""
        names = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        return [self.parameters[f"model.layers.{LAYERS + at}.{name}.weight"] for name in names], [self.layers[at]]

    def norm(self, hidden, weight):
        return rms_norm(hidden, weight.shape, weight, self.model.config.rms_norm_eps)

    def positions(self, hidden):
        return {"position_embeddings": self.model.model.rotary_emb(hidden, torch.arange(hidden.shape[1])[None])}

    def losses(self, batch, depths, detach=False):
        """The cross-entropy at each depth, over the batch's trained tokens. Each sample runs alone."""
        rows = zip(batch.rows("token_ids"), batch.rows("token_loss_mask"), strict=True)
        return sum(self._sums(ids, mask, depths, detach) for ids, mask in rows) / batch.mask.sum()

    def _sums(self, ids, mask, depths, detach):
        model, sums = self.model.model, []
        last = model(ids[None], use_cache=False).last_hidden_state
        inputs = last, model.get_input_embeddings()(ids[None]), self.model.lm_head.weight
        hidden, embedded, head = (x.detach() if detach else x for x in inputs)
        for k in range(1, depths + 1):
            at, length = (k - 1) % self.count, len(ids) - k
            if length < 2:
                sums.append(torch.zeros(()))
                continue
            (enorm, hnorm, projection, final), layers = self.parts(at)
            hidden = torch.cat([self.norm(embedded[:, k:], enorm), self.norm(hidden[:, :length], hnorm)], -1)
            hidden, causal = hidden @ projection.T, torch.full((1, 1, length, length), -torch.inf).triu(1)
            for layer in layers:
                hidden = layer(hidden, attention_mask=causal, **self.positions(hidden))
            hidden = self.norm(hidden, final)
            sums.append(cross_entropy(hidden[0, :-1] @ head.T, ids[k + 1 :], reduction="none")[mask[k + 1 :]].sum())
        return torch.stack(sums)

    def gradients(self, loss):
        return dict(zip(self.parameters, torch.autograd.grad(loss, list(self.parameters.values())), strict=True))


def assert_equals_transformers(trainer, folder):
    """The log-probs, GRPO's loss and each gradient agree, on groups that share their prompts."""
    batch = oracle.grpo_batch(model := tiny.plain(folder))
    logprobs = trainer.infer(batch, TokenLogprobs())["logprobs"]
    torch.testing.assert_close(logprobs, oracle.logprobs(model, batch), atol=TOLERANCE, rtol=0)
    loss = oracle.loss(model, batch)
    assert values(trainer.backward(batch, oracle.grpo_loss()))["loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), oracle.gradients(model, loss))
    assert error < TOLERANCE, name


def assert_trains_mtp(make, folder, layout, cfg, changes, kind=Predictor):
    """Each depth's metric and each gradient are the `Predictor`'s."""
    trainer, depths = make(folder, layout, cfg=cfg | {"mtp_loss_scaling_factor": 0.3}, **changes), cfg["mtp_num_layers"]
    predictor = kind(folder, 1 if cfg.get("mtp_use_repeated_layer") else depths)
    batch = oracle.grpo_batch(predictor.model)
    batch.samples["advantages"][:3] = 0  # a group that would otherwise skip the backward pass
    losses, main = predictor.losses(batch, depths, cfg.get("mtp_detach_heads")), oracle.loss(predictor.model, batch, 0)
    metrics = values(trainer.backward(batch, oracle.grpo_loss(kl=0)))
    ours = [metrics["loss"], *(metrics[f"mtp_{depth + 1}_loss"] for depth in range(depths))]
    assert ours == pytest.approx([main.item(), *losses.tolist()], rel=1e-5)
    expected = predictor.gradients(main + 0.3 * losses.mean())
    error, name = oracle.worst_error(oracle.gathered(trainer, "gradients"), expected)
    assert error < TOLERANCE, name
