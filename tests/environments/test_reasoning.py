"""reasoning-gym's tasks, as data and as an environment. Importing it takes seconds, so most of these are nightly."""

import importlib.util
import sys

import pytest

from nemo_rl.config.schema.data import DatasetConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.data.sources import Source
from nemo_rl.environments.reasoning import evaluates
from nemo_rl.environments.registry import Environments, problems
from nemo_rl.errors import UserError

installed = pytest.mark.skipif(not importlib.util.find_spec("reasoning_gym"), reason="needs reasoning-gym")


def rows(task, key="data.train", size=3, **keys):
    config = DatasetConfig(dataset_name="reasoning-gym", subset=task, max_samples=size, **keys)
    source = Source(config, key, "prompt", validating=key == "data.validation")
    source.check()
    assert source.env_name == "reasoning_gym"
    return [source.read(index)[1] for index in range(len(source))]


@pytest.fixture(scope="module")
def score(episode):
    config = EnvConfig(num_workers=1, timeout_seconds=60)
    with Environments({"reasoning_gym": config}, {"reasoning_gym"}) as environments:
        yield lambda pairs: environments.score(
            [episode(f"So <answer>{answer}</answer>", env="reasoning_gym", **row) for answer, row in pairs]
        )


def test_without_the_package_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(UserError, match=r"dataset_name=reasoning-gym: .* not installed; run `uv pip install"):
        rows("chain_sum")
    assert "not installed" in problems({}, {"reasoning_gym"})[0]


@installed
@pytest.mark.nightly
def test_a_task_takes_its_settings_and_scores_its_answers(score):
    made = rows("chain_sum", task_config={"min_terms": 2, "max_terms": 2})
    sums = [row["prompt"].partition(":")[2].partition("=")[0].split() for row in made]
    values = [int(a) + int(sign + b) for a, sign, b in sums]
    assert score([(value + off, row) for off in (0, 1) for value, row in zip(values, made, strict=True)]) == [
        *[1] * 3,
        *[0] * 3,
    ]
    assert score([("no number", rows("prime_factorization")[0]), ("", made[0])]) == [0, 0]


@installed
@pytest.mark.nightly
def test_rows_repeat_and_validation_has_others():
    train, again, validation = (
        {row["prompt"] for row in rows("chain_sum", key, 50, task_config={"min_digits": 4})}
        for key in ("data.train", "data.train", "data.validation")
    )
    assert train == again and len(train | validation) == 100


@installed
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        ("chain_sun", {}, "subset=chain_sun is not a task of reasoning-gym; did you mean chain_sum"),
        ("chain_sum", {"task_config": {"terms": 2}}, "task_config.terms is not a setting of chain_sum; use min_terms"),
        ("chain_sum", {"task_config": {"min_terms": 0}}, "does not suit chain_sum: min_terms must be positive"),
        ("chain_sum", {"split": "dev"}, "split=dev is not a split"),
        ("chain_sum", {"data_path": "rows.jsonl"}, "makes its own rows"),
    ],
)
def test_mistakes_are_named(task, keys, message):
    with pytest.raises(UserError, match=message):
        rows(task, **keys)


@installed
@pytest.mark.nightly
def test_every_task_accepts_its_own_answer_and_none_runs_a_reply(score, tmp_path):
    from reasoning_gym.factory import DATASETS

    made = {task: rows(task, size=2) for task in DATASETS.keys() - {"composite"}}
    answered = [row for pair in made.values() for row in pair if row["ground_truth"] is not None]
    rewards = score([(row["ground_truth"], row) for row in answered])
    assert len(answered) >= 200
    assert {row["task"] for row, reward in zip(answered, rewards, strict=True) if reward != 1} == set()

    score([(f"open({str(tmp_path / task)!r}, 'w')", pair[0]) for task, pair in made.items()])
    assert list(tmp_path.iterdir()) == []
    assert sum(evaluates(cls.score_answer) for cls, _ in DATASETS.values()) == 10  # At 0, the screening can go.
