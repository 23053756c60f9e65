"""On-policy distillation by policy gradient, from one teacher or several (Xiaomi, 2026, "MiMo-V2-Flash").

A token's advantage is its log-prob under its sample's teacher, less that under the policy. No reward enters it.
"""

import torch

from nemo_rl.algorithms.online import add_prev_logprobs, clip_advantages, policy_head, reference_logprobs, train_policy
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.metrics import Mean
from nemo_rl.objectives.interface import TokenLogprobs
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss
from nemo_rl.rollouts.schedule import Rollouts
from nemo_rl.run.loop import Steps
from nemo_rl.training.interface import Trainer


def train(
    recipe: GRPORecipe,
    steps: Steps,
    policy: Trainer,
    teachers: list[Trainer],
    reference: Trainer | None,
    rollouts: Rollouts,
) -> None:
    cfg, loss = recipe.on_policy_distillation, PolicyGradientLoss(recipe.loss_fn, policy_head(recipe))
    by_name = dict(zip((own.model_name for own in recipe.teacher_models.values()), teachers, strict=True))
    head = TokenLogprobs(recipe.policy.generation.temperature)  # no top-k or top-p, for either model
    for step in steps:
        batch = rollouts.collect(step).batch
        if reference:
            batch.tokens["reference_logprobs"] = reference_logprobs(step, batch, reference, recipe)
        add_prev_logprobs(step, batch, policy, recipe)

        prompts = [step.examples[group] for group in batch.samples["group"].tolist()]
        names = [cfg.teacher_of(prompt.env_name, prompt.columns) for prompt in prompts]
        logprobs = torch.zeros(len(batch.mask))
        with step.timed("teacher_logprob_inference"):
            for name in dict.fromkeys(names):
                own = [index for index, other in enumerate(names) if other == name]
                logprobs[batch.token_indices(own)] = by_name[name].infer(batch.select(own), head)["logprobs"]
        gap = (logprobs - batch.tokens["prev_unfiltered_logprobs"]).where(batch.mask, 0)
        batch.tokens |= {"teacher_logprobs": logprobs, "advantages": clip_advantages(gap, recipe)}
        step.log({"teacher_student_logprob_gap": Mean(float(gap.double().sum()), int(batch.mask.sum()))})

        train_policy(step, batch, policy, loss, recipe)
        rollouts.refit(policy.weights())
