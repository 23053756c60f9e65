"""Episodes with a generator whose replies are known, and a real environment process."""

import threading

import psutil
import pytest
import torch

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.config.secrets import Secrets
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.registry import Environments
from nemo_rl.environments.user import MAX_FAILED_STEPS
from nemo_rl.errors import UserError
from nemo_rl.generation.interface import Completion, Sampling
from nemo_rl.metrics import values
from nemo_rl.rollouts import episodes, stored
from nemo_rl.rollouts.episodes import EpisodeRunner
from tests import tiny
from tests.rollouts import scripted

TOKENIZER = tiny.tokenizer()
TOKENIZER.add_tokens(["hi"])  # so `h`, `i` is a split that the tokenizer would never make
H, I, EOS = TOKENIZER.convert_tokens_to_ids(["h", "i", "<eos>"])  # noqa: E741
CONFIGS = {"mine": EnvConfig(class_path=f"{scripted.__file__}:Scripted")}


class Says:
    """Gives `reply(seed)` as far as there is room, with the log-prob -1/n for its nth token."""

    def __init__(self, reply=lambda seed: [H, I, EOS], before=lambda requests: None):
        self.reply, self.before, self.requests, self.threads = reply, before, [], set()

    def generate(self, requests, sampling, on_result=lambda index, group: None):
        self.before(requests)
        self.requests += requests
        self.threads.add(threading.get_ident())
        groups = [[self.completion(seed, request.max_new_tokens) for seed in request.seeds] for request in requests]
        for index, group in enumerate(groups):
            on_result(index, group)
        return groups

    def completion(self, seed, room):
        ids = self.reply(seed)[:room]
        return Completion(ids, [-1 / (n + 1) for n in range(len(ids))], "stop" if ids[-1] == EOS else "length")


def by_seed(seed):
    return [*TOKENIZER.encode(str(seed)), EOS]


def prompt(*script, text="Q", env="mine"):
    ids, columns = TOKENIZER.encode(f"<bos>u:{text}<eos>a:"), {"script": script, "ground_truth": "7"}
    return Prompt(ids, [{"role": "user", "content": text}], columns, env, "rows.jsonl:1")


def policy(length=512, new=None):
    return PolicyConfig(model_name="tiny", max_total_sequence_length=length, generation={"max_new_tokens": new})


def shown(rollout, index=0):
    """The text, with trained tokens in brackets."""
    ids, mask = (rollout.batch.rows(name)[index].tolist() for name in ("token_ids", "token_loss_mask"))
    pieces = [f"[{TOKENIZER.decode([i])}]" if own else TOKENIZER.decode([i]) for i, own in zip(ids, mask, strict=True)]
    return "".join(pieces).replace("][", "")


@pytest.fixture(scope="module")
def shared():
    with Environments(CONFIGS, {"mine", "arithmetic"}) as environments:
        yield environments


@pytest.fixture
def play(shared):
    def play(*prompts, generator=None, seeds=(0,), turns=5, environments=shared, **limits):
        player = EpisodeRunner(policy(**limits), generator or Says(), environments, TOKENIZER, turns)
        return player.sample(prompts, [seeds] * len(prompts), Sampling())()

    return play


def test_three_turns_train_on_exactly_the_sampled_ids(play):
    generator = Says()
    rollout = play(prompt({"say": "hi", "reward": 1}, {"reward": -0.5}, {"reward": 4}), generator=generator)
    batch = rollout.batch
    assert shown(rollout) == "<bos>u:Q<eos>a:[hi<eos>]u:hi<eos>a:[hi<eos>]u:ok<eos>a:[hi<eos>]"
    assert TOKENIZER.encode("hi") != [H, I]
    assert batch.tokens["token_ids"][batch.mask].tolist() == [H, I, EOS] * 3 == rollout.episodes[0].completion_ids
    assert batch.tokens["generation_logprobs"][batch.mask].tolist() == pytest.approx([-1, -1 / 2, -1 / 3] * 3)
    starts = batch.mask.nonzero().flatten()[::3]
    assert [r.prompt for r in generator.requests] == [batch.tokens["token_ids"][:start].tolist() for start in starts]
    metrics = values(rollout.metrics())
    assert [metrics[name] for name in ("reward", "mean_turns", "mean_gen_tokens_per_sample")] == [4.5, 3, 9]


def test_the_environment_sees_the_whole_conversation(play):
    assert play(prompt({}, {"say": "LOG"}, {})).episodes[0].messages[-2]["content"] == "u=Q|a=hi|e=ok|a=hi"


def test_metadata_of_none_keeps_what_there_was(play):
    rollout = play(prompt({}, {"state": "none", "reward": 1}, {}), turns=4)
    assert rollout.records()[0]["rewards"] == 3


def test_the_last_turn_is_rewarded_and_its_observation_left_out(play):
    rollout = play(prompt(*[{"reward": 1}] * 9), turns=2)
    assert (shown(rollout), rollout.records()[0]["rewards"]) == ("<bos>u:Q<eos>a:[hi<eos>]u:ok<eos>a:[hi<eos>]", 2)


@pytest.mark.parametrize(
    ("limits", "expected", "reason"),
    [
        ({"new": 2}, "[hi]<eos>u:ok<eos>a:[hi]", "length"),
        ({"length": 9}, "[hi]", "length"),
        ({"length": 17}, "[hi<eos>]", "length"),
        ({"length": 18}, "[hi<eos>]u:ok<eos>a:[h]", "length"),
        ({"length": 20}, "[hi<eos>]u:ok<eos>a:[hi<eos>]", "stop"),
    ],
)
def test_limits_hold_for_each_reply_and_for_the_episode(play, limits, expected, reason):
    rollout = play(prompt({}, {}), **limits)
    assert (shown(rollout), rollout.episodes[0].finish_reason) == ("<bos>u:Q<eos>a:" + expected, reason)


def test_next_stop_strings_cut_the_next_reply_alone(play):
    rollout = play(prompt({"stop": ["45", "23"]}, {}, {}), generator=Says(lambda seed: by_seed(12345)))
    assert shown(rollout) == "<bos>u:Q<eos>a:[12345<eos>]u:ok<eos>a:[123]<eos>u:ok<eos>a:[12345<eos>]"


def test_other_environments_end_after_the_reply_of_a_single_turn(play, shared):
    plain, generator = prompt(env="arithmetic"), Says(by_seed)
    rollout = play(plain, prompt({}, {"reward": 5}), plain, generator=generator, seeds=(7, 8))
    assert rollout.batch.samples["rewards"].tolist() == [1, 0, 5, 5, 1, 0]
    assert rollout.batch.samples["turns"].tolist() == [1, 1, 2, 2, 1, 1]
    single = EpisodeRunner(policy(), generator, shared, TOKENIZER).sample([plain], [(7, 8)], Sampling())()
    added = [{"turns": 1, "messages": episode.messages} for episode in single.episodes]
    assert list(map(dict.__or__, single.records(), added)) == rollout.records()[:2]


def test_one_turn_is_one_call_on_this_thread_and_is_scored_later(shared, monkeypatch):
    calls, prompts = [], [prompt(env="arithmetic"), prompt(env="arithmetic"), prompt({"reward": 5})]
    generator = Says(by_seed, before=calls.append)
    with monkeypatch.context() as patch:
        patch.delattr(Environments, "score_parts")
        score = EpisodeRunner(policy(), generator, shared, TOKENIZER).sample(prompts, [(7, 8)] * 3, Sampling())
    assert [[list(request.seeds) for request in call] for call in calls] == [[[7, 8]] * 3]
    assert generator.threads == {threading.get_ident()}
    samples = score().batch.samples
    assert samples["rewards"].tolist() == [1, 0, 1, 0, 5, 5] and "turns" not in samples


def test_each_turn_has_its_own_seed_however_episodes_share_threads(play, monkeypatch):
    prompts, results = [prompt({}, {}, {}), prompt({}, {})], []
    for threads in (1, 4, 256):
        monkeypatch.setattr(episodes, "MAX_THREADS", threads)
        results.append(play(*prompts, generator=Says(by_seed), seeds=(1, 2, 2**64 - 1)).records())
    assert results[0] == results[1] == results[2]
    assert len({reply for record in results[0][:3] for reply in record["content"][1::2]}) == 9


def test_an_episode_ends_while_another_waits_for_its_first_reply(play):
    slow, third_turn = prompt({}, text="slow"), threading.Event()

    def before(requests):
        if any(request.prompt == slow.token_ids for request in requests):
            assert third_turn.wait(60)
        elif requests[0].prompt.count(H) == 2:
            third_turn.set()

    assert play(slow, prompt({}, {}, {}), generator=Says(before=before)).batch.samples["turns"].tolist() == [1, 3]


@pytest.mark.timeout(120)
def test_an_episode_goes_on_while_another_waits_for_its_environment(play, tmp_path):
    if len(psutil.Process().cpu_affinity()) < 2:
        pytest.skip("needs two cores")
    generator = Says(before=lambda requests: requests[0].prompt.count(H) == 2 and (tmp_path / "third").touch())
    with Environments({"mine": CONFIGS["mine"].model_copy(update={"num_workers": 2})}, {"mine"}) as two:
        slow = prompt({"after": str(tmp_path / "third"), "reward": 1})
        rollout = play(slow, prompt({}, {}, {"reward": 2}), generator=generator, environments=two)
    assert rollout.batch.samples["rewards"].tolist() == [1, 2]


def test_5000_episodes_are_all_under_way_on_a_bounded_number_of_threads(play):
    waiting, lock, everyone = [], threading.Lock(), threading.Event()

    def before(requests):
        with lock:
            waiting.extend(seed for request in requests for seed in request.seeds)
            if len(waiting) >= 5000:
                everyone.set()
        assert everyone.wait(60)

    generator = Says(before=before)
    rollout = play(*[prompt({"reward": n}) for n in range(500)], generator=generator, seeds=range(10))
    assert torch.equal(rollout.batch.samples["rewards"].long(), torch.arange(500).repeat_interleave(10))
    assert len(generator.threads) <= 256


def test_a_failed_turn_fails_its_episode_alone(play, caplog):
    failing = [prompt({"reward": 1}, {"reward": None}, {})] * 4
    rollout = play(*failing, prompt({"reward": 1}, {"exit": 3}, {}), prompt({}, {"reward": 2}))
    metrics = values(rollout.metrics())
    assert [metrics[name] for name in ("reward", "reward_failures", "mean_turns")] == [2, 5, 2]
    assert "exited with status 3" in caplog.text


def test_three_rollouts_with_no_reward_end_the_run(play):
    with Environments(CONFIGS, {"mine"}) as own:
        for _ in range(2):
            play(prompt({}, {"reward": None}), environments=own)
        with pytest.raises(UserError, match="scored nothing in 3 batches in a row"):
            play(prompt({}, {"reward": None}), environments=own)


@pytest.mark.nightly
def test_an_environment_that_always_dies_ends_the_run_within_a_rollout(play):
    with Environments(CONFIGS, {"mine"}) as own, pytest.raises(UserError, match="steps in a row: the scorer exited"):
        play(prompt({"exit": 3}), seeds=range(MAX_FAILED_STEPS), environments=own)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"observation": "ok"}, "returned 'ok' as an observation"),
        ({"observation": {"role": "assistant", "content": ""}}, "one of environment, user, tool as its `role`"),
        ({"observation": {"role": "tool", "content": 4}}, "text as its `content`"),
        ({"stop": "end"}, "returned 'end' as a conversation's next_stop_strings"),
        ({"stop": [""]}, "strings that are not empty"),
        ({"state": "lambda"}, "metadata that cannot be pickled"),
        ({"state": "no such"}, r"raised KeyError.*scripted\.py"),
    ],
)
def test_a_mistake_in_an_environment_is_a_message(play, line, message):
    with pytest.raises(UserError, match=rf"env\.mine\.class_path=.*{message}"):
        play(prompt({}, {}), prompt(line, {}))


def test_a_rollout_comes_back_from_a_checkpoint(play, tmp_path):
    prompts = [prompt({}, {"reward": 1}), prompt({}, text="R")]
    rollout = play(*prompts)
    stored.write(tmp_path, 2, 1, {}, rollout)
    ((_, _, read),) = stored.read(tmp_path, {}, Secrets())
    assert (read.records(), read.metrics()) == (rollout.records(), rollout.metrics()) and read.answers(prompts)
