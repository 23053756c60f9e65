"""`nemo-rl verify`: compares one step on the recipe's back end and layout with one on a single Automodel worker."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_rl.algorithms import kto, rm
from nemo_rl.algorithms.supervised import batch_of
from nemo_rl.batch import Batch
from nemo_rl.cluster import devices
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.config.loading import algorithm_of, load_recipe
from nemo_rl.config.schema.grpo import PolicyLossConfig
from nemo_rl.config.schema.megatron import FP8Config, MegatronConfig
from nemo_rl.config.schema.policy import AutomodelKwargs, DTensorConfig, PolicyConfig
from nemo_rl.config.schema.recipe import RECIPES, DPORecipe, RewardRecipe, RMRecipe, RolloutRecipe, SFTRecipe
from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.interface import Request, Sampling
from nemo_rl.generation.registry import build_generator
from nemo_rl.metrics import values
from nemo_rl.models import quirks
from nemo_rl.models.loading import load_config
from nemo_rl.models.source import source_of
from nemo_rl.objectives.interface import Loss, TokenLogprobs
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.objectives.preference import DPOLoss, KTOLoss
from nemo_rl.objectives.supervised import NLLLoss, sft_loss
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.rollouts.rollout import batch_of_groups
from nemo_rl.run.launch import Run
from nemo_rl.run.terminal import console
from nemo_rl.training.registry import backend_of
from nemo_rl.training.state.continued import with_its_adapter
from nemo_rl.training.trainer import MeshTrainer, build_trainer

# Rounding in fp32 reaches about 1e-5 in a deep model, and a wrong layout gives 1e-2 or more.
TOLERANCE = 1e-3
EXAMPLES, SAMPLES, NEW_TOKENS = 8, 4, 32


@dataclass(frozen=True)
class Comparison:
    """The errors of one kind of quantity, such as gradients, by name and in the order of their computation."""

    title: str
    errors: dict[str, float]

    @property
    def differing(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= TOLERANCE]


def verify(path: str, overrides: Sequence[str], layers: int | None) -> None:
    """Print each comparison, then raise `RunError` if any differs."""
    loaded = load_recipe(path, overrides, RECIPES[algorithm_of(path, overrides)])
    recipe = loaded.recipe
    recipe.policy.precision = "float32"  # in bf16, rounding would hide a fault
    recipe.policy.megatron_cfg.fp8_cfg, recipe.policy.megatron_cfg.transformer_impl = FP8Config(), "auto"
    if (generation := recipe.policy.generation).vllm_cfg.fp8_setting:
        console.print("vLLM is compared without FP8, whose rounding would hide a fault")
        generation.backend, generation.vllm_cfg.precision, generation.vllm_cfg.kv_cache_dtype = "vllm", None, "auto"
    recipe.policy.megatron_cfg.freeze_moe_router = False  # so that its gradient is compared too
    recipe.policy.megatron_cfg.moe_router_load_balancing_type = "none"  # Automodel has no such losses
    recipe.policy.megatron_cfg.mtp_num_layers = recipe.policy.megatron_cfg.moe_router_bias_update_rate = 0
    recipe.policy.dtensor_cfg.lora_cfg.dropout = 0  # its masks depend on the layout
    if layers is not None:
        _cut(recipe.policy, layers)
    source, config = source_of(recipe.policy), load_config(recipe.policy)
    recipe.policy = with_its_adapter(recipe.policy, source, config, recipe.scalar_head)
    trained = recipe.policy.parallelism
    frozen = AutomodelKwargs(freeze_config=trained.automodel_kwargs.freeze_config)
    one_worker = DTensorConfig(lora_cfg=trained.lora_cfg, automodel_kwargs=frozen)
    one_worker.use_flex_attention = False
    plain = recipe.policy.model_copy(
        update={"share_prefixes": False, "dtensor_cfg": one_worker, "megatron_cfg": MegatronConfig(), "trainer": None}
    )
    plain.use_fused_linear_logprobs = False
    with Run(loaded) as run:
        workers, settings = run.cluster.training, {"seed": recipe.loop.seed, "scalar_head": recipe.scalar_head}
        settings["random_adapters"] = True
        backend, layout = backend_of(recipe.policy).name, ParallelDims.of(recipe.policy, workers.size)
        console.print(f"Comparing {backend} ({layout}) with Automodel on one plain worker, in float32")
        ours = build_trainer(recipe.policy, workers, **settings)
        single = build_trainer(plain, LocalGroup(workers.device_type if devices.accelerator() else "cpu"), **settings)
        comparisons = _compare(ours, single, *_step(run, ours, single))

    for comparison in comparisons:
        errors, differing = comparison.errors, comparison.differing
        verdict = f"DIFFERS in {len(differing)} of {len(errors)}" if differing else "agrees"
        console.print(f"  {comparison.title:20} worst error {max(errors.values(), default=0):.1e}  {verdict}")
    if failed := next((comparison for comparison in comparisons if comparison.differing), None):
        first = failed.differing[0]
        raise RunError(
            f"the layout does not give what one worker gives. The first to differ is {first} ({failed.title}), "
            f"by {failed.errors[first]:.1e} where {TOLERANCE:g} is allowed"
        )
    console.print("The layout gives what one worker gives.", style="bold green")


def _cut(policy: PolicyConfig, layers: int) -> None:
    """Override the model's config so that it has only its first `layers` layers."""
    config = load_config(policy)
    if not 1 <= layers <= (depth := quirks.setting(config, "num_hidden_layers")):
        raise UserError(f"--layers {layers}: the model has {depth} layers; use 1 to {depth}")
    if quirks.setting(config, "num_kv_shared_layers", "hidden_size_per_layer_input", "per_layer_config"):
        raise UserError(f"--layers {layers}: the layers of `{config.model_type}` cannot be cut off; leave it out")
    megatron = policy.megatron_cfg
    megatron.num_layers_in_first_pipeline_stage = megatron.num_layers_in_last_pipeline_stage = None
    text, changes = quirks.text_config(config), policy.hf_config_overrides
    if text is not config:
        changes = changes.setdefault("text_config", {})
    for name in ("num_hidden_layers", "layer_types", "mlp_layer_types"):
        if value := text.to_dict().get(name := text.attribute_map.get(name, name)):
            changes[name] = value[:layers] if isinstance(value, list) else layers


def _step(run: Run[Any], ours: MeshTrainer, single: MeshTrainer) -> tuple[Batch, Loss]:
    """Build a small batch of the recipe's own data, and the loss to compare on it."""
    recipe = run.recipe
    examples: list[Any] = run.data.train.usable(EXAMPLES)
    if isinstance(recipe, RMRecipe):
        loss, prepare = rm.objective(recipe)
        return prepare(examples), loss
    if isinstance(recipe, RolloutRecipe):
        batch, loss = _rollout(run, ours, examples)
    elif isinstance(recipe, DPORecipe) and recipe.dpo.unpaired:
        batch, loss = kto.prepare(recipe, ours, single, examples), KTOLoss(recipe.dpo)
    elif isinstance(recipe, DPORecipe):
        batch = (loss := DPOLoss(recipe.dpo)).prepare(batch_of(examples))
    else:
        batch, loss = batch_of(examples), sft_loss(recipe.sft) if isinstance(recipe, SFTRecipe) else NLLLoss()
    # A reference equal to the policy would leave the KL term with no gradient to check.
    noise = 0.1 * torch.randn(len(batch.mask), generator=torch.Generator().manual_seed(0))
    batch.tokens["reference_logprobs"] = single.infer(batch, loss.head)["unfiltered_logprobs"] + noise
    batch.tokens.pop("routed_experts", None)
    return batch, loss


def _rollout(run: Run[RolloutRecipe], ours: MeshTrainer, prompts: list[Any]) -> tuple[Batch, Loss]:
    """Sample a batch with weights refitted from the sharded trainer. Its advantages are random, so none is zero."""
    policy, cfg = run.recipe.policy, run.recipe.policy.generation
    beside = ours.weights() if cfg.colocated.enabled else None
    for prompt in prompts:  # An agent would write its own, and any text serves to compare layouts.
        ids = (
            prompt.token_ids
            or run.tokenizer.encode(repr(prompt.columns)[:1000])[: policy.max_total_sequence_length // 2]
        )
        prompt.token_ids = ids
    requests = [
        Request(
            prompt.token_ids,
            range(at * SAMPLES, (at + 1) * SAMPLES),
            min(NEW_TOKENS, policy.max_total_sequence_length - len(prompt.token_ids)),
            prompt.images,
        )
        for at, prompt in enumerate(prompts)
    ]
    engine = build_generator(policy, run.cluster.generation, run.tokenizer, run.recipe.cluster, beside=beside)
    with closing(engine):
        engine.load_weights(ours.weights())
        # With top-k or top-p, rounding could move a token across the cut and look like a fault.
        batch = batch_of_groups(requests, engine.generate(requests, Sampling(cfg.temperature)))
        engine.sleep()
    batch.samples["advantages"] = torch.randn(len(batch), generator=torch.Generator().manual_seed(0))
    # A user's loss may read these too.
    batch.samples |= {"rewards": batch.samples["advantages"].sigmoid(), "age": torch.zeros_like(batch.lengths)}
    batch.tokens["teacher_logprobs"] = 0.9 * batch.tokens["generation_logprobs"]
    settings = run.recipe.loss_fn if isinstance(run.recipe, RewardRecipe) else PolicyLossConfig()
    return batch, PolicyGradientLoss(settings, TokenLogprobs(cfg.temperature))


def _relative(ours: Tensor, expected: Tensor, floor: float = 1e-30) -> float:
    return float((ours - expected).double().norm() / expected.double().norm().clamp(min=floor))


def _compare(ours: MeshTrainer, single: MeshTrainer, batch: Batch, loss: Loss) -> list[Comparison]:
    """Compare the two trainers' module outputs, head outputs, loss and gradients, and the sampler's log-probs."""
    expected_trace = {}
    for name, tokens, trace in single.trace(batch, loss.head):
        expected_trace.setdefault(name, torch.zeros(len(batch.mask)))[tokens] = trace
    by_rank: dict[str, list[float]] = {name: [] for name in expected_trace}
    for name, tokens, trace in ours.trace(batch, loss.head):
        by_rank[name].append(_relative(trace, expected_trace[name][tokens]))
    modules = {name: float(torch.tensor(errors).max()) for name, errors in by_rank.items() if errors}  # keeps a NaN

    (name, expected), *_ = single.infer(batch, loss.head).items()
    outputs = {"the head": float((ours.infer(batch, loss.head)[name] - expected).abs().max())}
    losses = [values(trainer.backward(batch, loss))["loss"] for trainer in (ours, single)]

    wanted = {name: tensor for bucket in single.tensors("gradients") for name, tensor in bucket.items()}
    # A gradient that is zero but for rounding, as a key bias's may be, is measured against the largest.
    floor = 1e-4 * max(float(tensor.norm()) for tensor in wanted.values())
    gradients = dict.fromkeys(reversed(wanted), float("inf"))
    for bucket in ours.tensors("gradients"):
        gradients |= {name: _relative(tensor, wanted[name], floor) for name, tensor in bucket.items()}

    comparisons = [
        Comparison("module outputs", modules),
        Comparison("values" if name == "values" else "log-probs", outputs),
        Comparison("loss", {"the loss": abs(losses[0] - losses[1]) / max(1.0, abs(losses[1]))}),
        Comparison("gradients", gradients),
    ]
    if "generation_logprobs" in batch.tokens:
        gap = float((batch.tokens["generation_logprobs"] - expected).abs().max())
        comparisons.append(Comparison("sampler's log-probs", {"the engine": gap}))
    return comparisons
