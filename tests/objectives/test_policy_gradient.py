import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_rl.batch import Batch
from nemo_rl.config.schema.grpo import PolicyLossConfig
from nemo_rl.objectives.interface import TokenLogprobs, denominators
from nemo_rl.objectives.policy_gradient import PolicyGradientLoss

FIELDS = ("logprobs", "unfiltered_logprobs", "prev_logprobs", "generation_logprobs", "reference_logprobs")
MASKS = [[0, 0, 1, 1, 1], [0, 1], [0, 1, 0, 1, 1, 1, 1], [0, 0, 1, 1]]

configs = st.builds(
    PolicyLossConfig,
    reference_policy_kl_penalty=st.sampled_from([0.3, 0.0]),
    reference_policy_kl_type=st.sampled_from(["k1", "k2", "k3"]),
    ratio_clip_min=st.sampled_from([0.2, 1.0]),
    ratio_clip_max=st.sampled_from([0.28, 0.0]),
    ratio_clip_c=st.sampled_from([None, 1.5]),
    token_level_loss=st.booleans(),
    use_importance_sampling_correction=st.booleans(),
)


def random_batch(seed, masks=MASKS):
    """The head's outputs travel in the batch, so that they are split with it."""
    generator = torch.Generator().manual_seed(seed)
    batch = Batch.from_lists([[1] * len(mask) for mask in masks], masks)
    batch.tokens |= {name: -1.5 * torch.rand(len(batch.mask), generator=generator) for name in FIELDS}
    batch.samples["advantages"] = torch.randn(len(batch), generator=generator)
    return batch


def one_token(advantage=0.0, **fields):
    batch = Batch.from_lists([[1, 1]], [[False, True]], **{name: [[0, fields.get(name, -5.0)]] for name in FIELDS})
    batch.samples["advantages"] = torch.tensor([advantage])
    return batch


def with_gradients(batch, compute):
    outputs = {name: batch.tokens[name].clone().requires_grad_() for name in FIELDS[:2]}
    results = compute(Batch(batch.lengths, batch.tokens | outputs, batch.samples))
    gradients = torch.autograd.grad(results["loss"], outputs, materialize_grads=True)
    return {name: value.detach() for name, value in results.items()} | gradients


def run(batch, config=None, size=100, **keys):
    """The loss, the metrics and the gradient for each output, in micro-batches of `size`, as a trainer has them."""
    loss = PolicyGradientLoss(config or PolicyLossConfig(**keys), TokenLogprobs())
    counts = denominators(batch)

    def compute(batch):
        results = {}
        for part in batch.split(size):
            output = loss(part.tokens, part)
            for name, value in [*(("loss", term) for term in output.terms), *output.metrics.items()]:
                results[name] = results.get(name, 0) + value.total / counts[value.per]
        return results

    return with_gradients(batch, compute)


def as_published(batch, config):
    """The papers' formulas, one sample at a time."""
    losses = []
    for mask, advantage, *rows in zip(
        batch.rows("token_loss_mask"), batch.samples["advantages"], *map(batch.rows, FIELDS), strict=True
    ):
        new, unfiltered, old, sampler, reference = (row[mask] for row in rows)
        ratio = new.exp() / old.exp()
        clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
        gain = torch.minimum(ratio * advantage, clipped * advantage)
        if config.ratio_clip_c and advantage < 0:
            gain = torch.maximum(gain, config.ratio_clip_c * advantage)
        if config.use_importance_sampling_correction:
            gain = gain * old.exp() / sampler.exp()
        p, q = unfiltered.exp(), reference.exp()
        kl = {"k1": (p / q).log(), "k2": (p / q).log() ** 2 / 2, "k3": q / p - 1 - (q / p).log()}
        losses.append(config.reference_policy_kl_penalty * p / p.detach() * kl[config.reference_policy_kl_type] - gain)
    return {"loss": (torch.cat(losses) if config.token_level_loss else torch.stack([x.mean() for x in losses])).mean()}


@given(configs, st.integers(0, 1000))
def test_loss_and_gradient_follow_the_published_formulas(config, seed):
    batch = random_batch(seed)
    expected, result = with_gradients(batch, lambda batch: as_published(batch, config)), run(batch, config)
    torch.testing.assert_close({name: result[name] for name in expected}, expected)


@given(configs, st.integers(1, 3))
def test_no_number_depends_on_the_micro_batch_size(config, size):
    torch.testing.assert_close(run(random_batch(0), config, size), run(random_batch(0), config))


@pytest.mark.parametrize(("token_level", "expected"), [(True, 1.0), (False, 2.0)])
def test_one_token_of_loss_four_beside_three_of_none(token_level, expected):
    batch = random_batch(0, [[0, 1], [0, 1, 1, 1]])
    batch.samples["advantages"] = torch.tensor([-4.0, 0])
    del batch.tokens["prev_logprobs"], batch.tokens["reference_logprobs"]
    assert run(batch, size=1, reference_policy_kl_penalty=0, token_level_loss=token_level)["loss"] == expected


@given(configs, st.sampled_from([math.nan, math.inf, -math.inf, 1e30]))
def test_masked_tokens_and_samples_change_nothing_whatever_they_hold(config, junk):
    clean = random_batch(0)
    dirty = Batch.concatenate([clean, random_batch(1, [[0, 0, 0]])])
    dirty.samples["advantages"][-1] = junk
    for name in FIELDS:
        dirty.tokens[name][~dirty.mask] = junk
    expected = run(clean, config)
    expected |= {name: torch.cat([expected[name], torch.zeros(3)]) for name in FIELDS[:2]}
    torch.testing.assert_close(run(dirty, config), expected)


@given(configs)
def test_absent_old_logprobs_are_the_current_ones(config):
    batch = random_batch(0)
    batch.tokens["prev_logprobs"] = batch.tokens["logprobs"]
    expected = run(batch, config)
    del batch.tokens["prev_logprobs"]
    result = run(batch, config)
    torch.testing.assert_close(result, expected)
    assert result["logprobs"][batch.mask].all()


@pytest.mark.parametrize(
    ("advantage", "ratio", "loss", "clipped"),
    [
        (2, 1.25, -2.5, False),
        (2, 1.5, -2.56, True),
        (2, 0.5, -1.0, False),
        (-2, 0.5, 1.6, True),
        (-2, 2.5, 5.0, False),
        (-2, 10, 6.0, True),
        (0, 10, 0.0, False),
    ],
)
def test_clipping_is_asymmetric_and_dual(advantage, ratio, loss, clipped):
    result = run(one_token(advantage, logprobs=-5 + math.log(ratio)), ratio_clip_max=0.28, ratio_clip_c=3)
    assert result["loss"] == pytest.approx(loss, abs=1e-5)
    assert result["logprobs"][1] == pytest.approx(0 if clipped else loss, abs=1e-5)
    assert result["clipped_share"] == clipped


@pytest.mark.parametrize(
    ("kind", "value", "gradient"), [("k3", 0.1927, 0.2218), ("k1", 0.1927, 0.2218), ("k2", 0.1723, 0.1723)]
)
def test_the_kl_term_has_the_gradient_of_its_expectation(kind, value, gradient):
    """Four draws of the first token and one of the second are the policy (0.8, 0.2) exactly."""
    logits = torch.tensor([0.8, 0.2]).log().requires_grad_()
    logprobs = logits.log_softmax(0)[[0, 0, 0, 0, 0, 1]]
    batch = Batch.from_lists([[1] * 6], [[0] + [1] * 5], generation_logprobs=[[0] * 6])
    batch.tokens["reference_logprobs"] = torch.full((6,), math.log(0.5))
    batch.samples["advantages"] = torch.zeros(1)
    config = PolicyLossConfig(reference_policy_kl_penalty=1, reference_policy_kl_type=kind)
    output = PolicyGradientLoss(config, TokenLogprobs())({"logprobs": torch.zeros(6), FIELDS[1]: logprobs}, batch)
    loss = sum(term.total for term in output.terms) / 5
    loss.backward()
    assert loss.item() == pytest.approx(value, abs=1e-4)
    assert logits.grad[0].item() == pytest.approx(gradient, abs=1e-4)


@pytest.mark.parametrize(
    ("inner", "outer", "kl", "gradient"),
    [(None, None, math.e**4 - 5, -4), (2, None, math.e**2 - 3, 0), (None, 10, 10, 0)],
)
def test_a_clamp_bounds_the_kl_and_stops_its_gradient(inner, outer, kl, gradient):
    batch = one_token(reference_logprobs=-1.0)
    result = run(batch, reference_policy_kl_penalty=1, kl_input_clamp_value=inner, kl_output_clamp_value=outer)
    assert result["kl_penalty"] == pytest.approx(kl, rel=1e-5)
    assert result["unfiltered_logprobs"][1] == pytest.approx(gradient, abs=1e-4)


def test_metrics_of_one_token():
    probabilities = dict(zip(FIELDS, [0.3, 0.1, 0.2, 0.4, 0.2], strict=True))
    result = run(one_token(1.0, **{name: math.log(p) for name, p in probabilities.items()}))
    expected = {
        "kl_penalty": 2 - 1 - math.log(2),
        "approx_entropy": -0.75 * math.log(0.3),
        "token_mult_prob_error": 2,
        "gen_kl_error": 0.5 - 1 - math.log(0.5),
        "probs_ratio": 1.5,
    }
    assert {name: result[name].item() for name in expected} == pytest.approx(expected, abs=1e-5)


def test_bf16_logprobs_are_compared_in_fp32():
    batch = random_batch(0)
    batch.tokens |= {name: batch.tokens[name].bfloat16() for name in FIELDS}
    widened = Batch(batch.lengths, batch.tokens | {name: batch.tokens[name].float() for name in FIELDS}, batch.samples)
    assert run(batch)["loss"] == run(widened)["loss"]


@pytest.mark.parametrize(("penalty", "needed"), [(0, [True, False, True, False]), (0.1, [True] * 4)])
def test_only_samples_with_no_gradient_may_be_skipped(penalty, needed):
    batch, config = random_batch(0), PolicyLossConfig(reference_policy_kl_penalty=penalty, ratio_clip_min=1)
    batch.samples["advantages"] = torch.tensor([-1.0, 0, -2, 0])
    result = run(batch, config)
    assert PolicyGradientLoss(config, TokenLogprobs()).needs_gradient(batch).tolist() == needed
    assert (batch.per_sample(result["logprobs"].abs() + result["unfiltered_logprobs"].abs()) > 0).tolist() == needed


@pytest.mark.gpu
@pytest.mark.parametrize("token_level", [True, False])
def test_a_gpu_gives_the_same_sums(token_level):
    loss = PolicyGradientLoss(PolicyLossConfig(token_level_loss=token_level), TokenLogprobs())
    on_cpu, on_gpu = (loss(b.tokens, b) for b in (random_batch(0), random_batch(0).to(torch.device("cuda"))))
    torch.testing.assert_close([term.total.cpu() for term in on_gpu.terms], [term.total for term in on_cpu.terms])
