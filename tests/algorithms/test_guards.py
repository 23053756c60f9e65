"""The two keys that keep outliers out of an update."""

from nemo_rl.rollouts import scoring
from tests.algorithms.test_relatives import recipe


def test_advantages_are_clipped_and_a_sample_that_the_sampler_got_wrong_is_left_out(command, tiny_model, monkeypatch):
    def first_sample_astray(*arguments, right=scoring.batch_of_calls):
        batch = right(*arguments)
        batch.tokens["generation_logprobs"][: batch.lengths[0]] -= 1
        return batch

    monkeypatch.setattr(scoring, "batch_of_calls", first_sample_astray)
    guards = ["grpo.advantage_clip_low=-0.25", "grpo.advantage_clip_high=0.5", "grpo.seq_logprob_error_threshold=2.7"]
    result = command("grpo", recipe(tiny_model("qwen3"), steps=1), *guards)  # e is just above 2.7
    samples, (metrics,) = result.lines("train_data_step1"), result.lines("metrics")
    advantages = [sample["advantages"] for sample in samples]
    assert (min(advantages), max(advantages)) == (-0.25, 0.5)
    assert [any(sample["token_loss_mask"]) for sample in samples] == [False] + [True] * 31
    assert metrics["train/num_masked_seqs_by_logprob_error"] == 1 and metrics["train/logprob_drift"] < 1e-4
