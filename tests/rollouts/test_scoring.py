"""A group is scored as soon as it is complete, and failures are still judged by whole rollouts."""

import threading
import weakref

import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.environments.arithmetic import ArithmeticScorer
from nemo_rl.environments.registry import Environments, problems, score_by_group
from nemo_rl.environments.tally import note
from nemo_rl.errors import RunError
from nemo_rl.generation.interface import Completion, Sampling
from nemo_rl.rollouts.episodes import EpisodeRunner
from nemo_rl.rollouts.scoring import Replies
from tests.rollouts.test_multi_turn import TOKENIZER, Says, by_seed, policy, prompt

PROMPTS, SEEDS = [prompt(env="arithmetic")] * 3, [[7, 1], [2, 7], [3, 4]]


class Backwards(Says):
    """Finishes the last request first, and calls `between` after each."""

    def __init__(self, between):
        super().__init__(by_seed)
        self.between = between

    def generate(self, requests, sampling, on_result):
        for index, group in reversed(list(enumerate(super().generate(requests, sampling)))):
            on_result(index, group)
            self.between(index)


def runner(generator, **config):
    return EpisodeRunner(
        policy(), generator, Environments({"arithmetic": EnvConfig(**config)}, {"arithmetic"}), TOKENIZER
    )


@pytest.fixture
def calls(monkeypatch):
    """The replies of each call of the scorer, a semaphore that counts them, and what it reviews."""
    seen, count, reviewed, score = [], threading.Semaphore(0), [], ArithmeticScorer.score

    def watched(scorer, episodes):
        seen.append(replies := [episode.reply for episode in episodes])
        note(reviewed.append, replies)
        count.release()
        return score(scorer, episodes)

    monkeypatch.setattr(ArithmeticScorer, "score", watched)
    return seen, count, reviewed


def test_each_group_is_scored_before_the_next_has_finished_and_the_rollout_keeps_its_order(calls):
    seen, count, reviewed = calls

    def wait(index):
        assert count.acquire(timeout=60)

    rollout = runner(Backwards(wait)).sample(PROMPTS, SEEDS, Sampling())()
    assert seen == [["3", "4"], ["2", "7"], ["7", "1"]] and reviewed == [["7", "1", "2", "7", "3", "4"]]
    assert rollout.batch.samples["group"].tolist() == [0, 0, 1, 1, 2, 2]
    assert [reward == 1 for reward in rollout.batch.samples["rewards"]] == [True, False, False, True, False, False]


def test_a_reward_that_is_not_scored_by_group_gets_one_call_and_makes_one_part(calls):
    pending = runner(Backwards(lambda index: None), score_by_group=False).sample(PROMPTS, SEEDS, Sampling())
    assert calls[0] == []
    assert [len(part.batch) for part in pending.in_parts(3)] == [6]
    assert calls[0] == [["7", "1", "2", "7", "3", "4"]]


def test_whoever_waits_for_a_part_gets_the_engines_error():
    def fail(index):
        raise RunError("the engine has failed")

    own = runner(Backwards(fail))
    with pytest.raises(RunError):
        own.sample(PROMPTS, SEEDS, Sampling(), pending := own.pending(3))
    with pytest.raises(RunError, match="the engine has failed"):
        next(pending.in_parts(3))


def test_groups_that_finish_after_a_rewards_error_are_dropped_in_silence(monkeypatch):
    monkeypatch.setattr(ArithmeticScorer, "score", lambda *_: 1 / 0)
    pending, group = runner(None).pending(2), Replies(PROMPTS[0], [Completion([5], [0.0], "stop")])
    pending.add(0, group)
    with pytest.raises(ZeroDivisionError):
        next(pending.in_parts(2))
    pending.add(1, group)  # in the engine's callback, where an error would print a traceback for every group


def test_single_samples_keep_as_many_requests_in_flight_as_a_scorer_allows(monkeypatch):
    everyone = threading.Barrier(200, timeout=60)
    monkeypatch.setattr(ArithmeticScorer, "score", lambda *_: [float(everyone.wait())])
    rollout = runner(None).score(PROMPTS[:1] * 200, [[Completion([5], [0.0], "stop")]] * 200)
    assert sorted(rollout.batch.samples["rewards"].tolist()) == list(range(200))


def test_the_reader_learns_that_no_thread_could_start_for_a_group(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pending = runner(None).pending(1)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        pending.add(0, Replies(PROMPTS[0], [Completion([5], [0.0], "stop")]))
    with pytest.raises(RuntimeError, match="can't start"):
        pending()


def test_a_rollout_that_has_been_read_keeps_no_completion():
    pending = runner(None, score_by_group=False).pending(1)
    pending.add(0, Replies(PROMPTS[0], [completion := Completion([5], [0.0], "stop")]))
    kept, completion = weakref.ref(completion), None
    assert len(pending().batch) == 1 and kept() is None


@pytest.mark.parametrize(
    ("config", "multi_turn", "expected"),
    [
        ({}, False, True),
        ({"reward_function": "a.b"}, False, False),
        ({"reward_function": "a.b", "score_by_group": True}, False, True),
        ({"reward_functions": [{"name": "format"}, {"name": "own", "reward_function": "a.b"}]}, False, False),
        ({"class_path": "a.B"}, False, False),
        ({"class_path": "a.B"}, True, True),
        ({"agent": "a.b"}, False, True),
        ({"model_name": "m"}, False, False),
    ],
)
def test_a_users_code_gets_whole_steps_unless_it_says_otherwise(config, multi_turn, expected):
    assert score_by_group({"math": EnvConfig(**config)}, {"math"}, multi_turn=multi_turn) == expected


def test_a_reward_model_cannot_score_by_group():
    (problem,) = problems({"mine": EnvConfig(model_name="m", score_by_group=True)}, {"mine"})
    assert problem.startswith("env.mine.score_by_group=true, but a reward model")
