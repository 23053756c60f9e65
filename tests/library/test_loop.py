"""A loop of the user's own, against the built-in one and against plain transformers."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

import nemo_rl
from nemo_rl.library.samples import Samples, TokenValues
from nemo_rl.rollouts.tree import batch_of_calls
from tests import tiny
from tests.library.runs import CONFIG, EXAMPLES, ROWS, SAVING, config, letters, records, untimed
from tests.training import trees


@pytest.fixture
def objects(tiny_model):
    return {"model": tiny_model(), "train_dataset": ROWS, "reward": letters}


def oracle_logprobs(model, record):
    ids = torch.tensor(record["token_ids"])
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logprobs[torch.tensor(record["token_loss_mask"][1:]).bool()]


def test_grpo_written_with_the_verbs_gives_the_built_in_loops_metrics(objects):
    given = config(
        grpo={"use_leave_one_out_baseline": False, "normalize_rewards": False, "val_at_end": True},
        loss_fn={"reference_policy_kl_penalty": 0.1},
        policy={"train_global_batch_size": 4},
    )
    with nemo_rl.start(given, eval_dataset=ROWS[:2], **objects) as loop:
        for _ in loop:
            rewards = loop.score(samples := loop.sample()).view(2, 4)
            loop.train(samples, advantages=(rewards - rewards.mean(1, keepdim=True)).flatten())
    expected = untimed(nemo_rl.train(given, eval_dataset=ROWS[:2], **objects))
    del expected["train/avg_trajectory_age"]
    assert untimed(loop.run) == expected and expected["train/grad_norm"][2] > 0


def test_a_loss_function_and_its_fields_give_the_update_of_plain_torch(objects):
    optimizer = {"name": "torch.optim.SGD", "kwargs": {"lr": 0.5}}
    given = config(grpo={"max_num_steps": 1}, policy={"optimizer": optimizer, "max_grad_norm": None})
    with nemo_rl.start(given, **objects) as loop:
        for _ in loop:
            samples = loop.sample() + loop.sample(["Hello", [{"role": "user", "content": "Bye"}]], n=1)
            before, picked = loop.logprobs(samples), samples[[9, 0, 5, 0]]
            loop.train(picked, lambda logprobs, old, weight: weight * old * logprobs, old=before, weight=[1, 2, 3, 4])
            loop.save("now")
            after, start = loop.logprobs(picked).sum(), loop.logprobs(picked, reference=True).sum()
    assert picked.groups.tolist() == [0, 1, 2, 1] and picked.messages[0][0]["content"] == "Bye"

    model, stored = tiny.plain(objects["model"]), records(loop.run, "train_data_step1")
    assert [own["content"][-1] for own in stored] == samples.completions
    torch.testing.assert_close(before.fetch(), [oracle_logprobs(model, own).detach() for own in stored])
    rows = [oracle_logprobs(model, stored[index]) for index in (9, 0, 5, 0)]
    torch.testing.assert_close(start, torch.stack([row.sum().detach() for row in rows]))
    torch.cat([weight * row.detach() * row for weight, row in enumerate(rows, 1)]).mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    torch.testing.assert_close(tiny.plain("now").state_dict(), model.state_dict(), atol=1e-4, rtol=0)
    assert after[1] == pytest.approx(oracle_logprobs(model, stored[0]).sum().item(), rel=1e-3)


def test_any_number_of_updates_in_a_step_resumes_exactly_after_a_failure(objects):
    schedule = {"name": "torch.optim.lr_scheduler.ExponentialLR", "kwargs": {"gamma": 0.5}}

    def run(folder, failing=None):
        given = config(grpo={"max_num_steps": 4}, policy={"scheduler": schedule}, logger={"log_dir": folder})
        saving = f"checkpointing={{enabled:true,checkpoint_dir:{folder}/saved}}"
        with nemo_rl.start(given, saving, **objects) as loop:
            for step in loop:
                samples = loop.sample()
                if step == failing:
                    raise ZeroDivisionError
                for _ in range([3, 0, 1, 1][step - 1]):
                    loop.train(samples, advantages=loop.score(samples) - 0.1)
        return untimed(loop.run)

    with pytest.raises(ZeroDivisionError):
        run("broken", failing=3)
    assert Path("broken/saved/step_2").is_dir()
    assert run("broken") == (whole := run("whole"))
    assert whole["train/lr"] == pytest.approx({1: 1e-2, 3: 1e-2 / 4, 4: 1e-2 / 8})
    assert whole["train/probs_ratio"][3] == 1 != whole["train/probs_ratio"][1]


def test_only_what_is_asked_for_is_scored_and_a_break_ends_the_run(objects):
    calls = []
    reward = {"reward": lambda completions: calls.append(completions) or [1, None][: len(completions)]}
    with nemo_rl.start(CONFIG, SAVING[0], "grpo.max_num_steps=5", **objects | reward) as loop:
        for step in loop:
            samples = loop.sample()
            if step == 2:
                break
            assert not calls and loop.score(samples[2:4]).isnan().tolist() == [False, True]
            assert loop.score(samples[2]).tolist() == [1] and calls == [samples[2:4].completions]
            assert loop.sample().completions != samples.completions and loop.train(samples[[]]) == {}
            loop.log(mine=1), loop.log(mine=2), loop.save()
    metrics = loop.run.metrics
    assert [metrics[f"train/{name}"] for name in ("reward", "reward_failures", "mine")] == [
        {1: 1},
        {1: 1, 2: 0},
        {1: 1.5},
    ]
    assert loop.run.model and sorted(path.name for path in Path().rglob("step_*")) == ["step_1", "step_2"]


def test_misuse_is_refused_with_the_fix(tiny_model):
    with (
        pytest.raises(nemo_rl.UserError, match=r"~grpo\.use_dynamic_sampling"),
        nemo_rl.start(CONFIG, "grpo.use_dynamic_sampling=true", model="any"),
    ):
        pass
    with nemo_rl.start(CONFIG, model=tiny_model(), train_dataset=[{"prompt": "a"}, {"prompt": "b"}]) as loop:
        samples, other = loop.sample(["a"]), loop.sample(["b"], greedy=True)
        with pytest.raises(nemo_rl.UserError, match="inside `for step in loop:`"):
            loop.train(samples)
        for _ in loop:
            for message, call in {
                "pass reward=": lambda: loop.score(samples),
                "one number for each of the 4 samples": lambda: loop.train(samples, advantages=[1]),
                "not finite": lambda: loop.train(other, advantages=[torch.nan]),
                "the only field is `advantages`": lambda: loop.train(other, weights=[1]),
                "for other samples": lambda: loop.train(samples, print, old=loop.logprobs(other)),
                "a loss for each token": lambda: loop.train(samples, lambda logprobs: logprobs.mean()),
                "no gradient": lambda: loop.train(samples, lambda logprobs: logprobs.detach()),
                "not a list": lambda: loop.train(samples.completions),
                "a list of prompts": lambda: loop.sample("a"),
                "no room to generate": lambda: loop.sample(["a" * 3000]),
                "checkpointing.enabled": loop.save,
                "not empty": lambda: loop.save("logs"),
                "only once": lambda: iter(loop),
            }.items():
                with pytest.raises(nemo_rl.UserError, match=message):
                    call()


def test_the_example_of_rejection_sampling_is_short_and_learns(tiny_model, monkeypatch):
    example = EXAMPLES / "rejection_sampling.py"
    assert len(example.read_text().splitlines()) < 30
    small = [f"policy.model_name={tiny_model()}", "policy.generation.max_new_tokens=4", "cluster.device=cpu"]
    small += ["env.mine.reward_function=tests.algorithms.rewards.letters", "data.train.env_name=mine"]
    small += ["grpo.max_num_steps=10", "policy.optimizer.kwargs.lr=1e-2", "policy.train_micro_batch_size=64"]
    monkeypatch.setattr(sys, "argv", [str(example), *small])
    run = runpy.run_path(str(example))["loop"].run
    assert run.metrics["train/kept"][1] == sum(own["rewards"] > 0 for own in records(run, "train_data_step1")) < 64
    assert run.metrics["validation/accuracy"][10] > run.metrics["validation/accuracy"][0] + 0.1


def test_a_function_gets_the_old_logprobs_and_one_sample_for_a_prompt_is_enough(objects):
    def moved(logprobs, prev_logprobs):
        return logprobs - prev_logprobs

    with nemo_rl.start(config(grpo={"max_num_steps": 1, "num_generations_per_prompt": 1}), **objects) as loop:
        for _ in loop:
            before = loop.logprobs(samples := loop.sample())
            assert len(samples) == 2 and loop.train(samples, moved)["loss"] == 0
            change = (loop.logprobs(samples).sum() - before.sum()).sum() / samples.lengths.sum()
            assert loop.train(samples, moved)["loss"] == pytest.approx(float(change), abs=1e-4) and change < -0.1
            assert loop.train(samples, moved, prev_logprobs=loop.logprobs(samples))["loss"] == pytest.approx(
                0, abs=1e-5
            )


@pytest.mark.parametrize("key", ["loss_fn.force_on_policy_ratio=true", "grpo.seq_logprob_error_threshold=2"])
def test_a_key_that_needs_fresh_samples_refuses_older_ones(objects, key):
    with nemo_rl.start(CONFIG, "grpo.max_num_steps=1", key, **objects) as loop:
        for _ in loop:
            loop.train(samples := loop.sample(), advantages=[1] * 8)
            with pytest.raises(nemo_rl.UserError, match=key.partition("=")[0]):
                loop.train(samples, advantages=[1] * 8)


def test_a_handle_gives_a_trees_values_in_the_order_of_drawing():
    episodes, groups = trees.episodes_of(trees.EXAMPLE)
    batch = batch_of_calls(episodes, groups)
    handle = TokenValues(Samples([(None, index) for index in range(len(batch))]), batch, batch.tokens["token_ids"])
    drawn = [[token for call in calls for token in call.completion.token_ids] for calls in episodes]
    assert [own.tolist() for own in handle.fetch()] == drawn
