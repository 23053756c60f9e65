"""The reward-model environment, against plain transformers."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nemo_rl.batch import Batch
from nemo_rl.cluster.local import LocalGroup
from nemo_rl.cluster.start import start_cluster
from nemo_rl.config.schema.cluster import ClusterConfig
from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.environments.interface import Episode
from nemo_rl.errors import UserError
from nemo_rl.objectives.supervised import NLLLoss
from nemo_rl.rollouts.reward_model import start_environments
from nemo_rl.training.trainer import build_trainer
from tests import tiny
from tests.algorithms.conftest import command  # noqa: F401

TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
TALKS = [("Why?", "Because."), ("Why?", "é\n\nno"), ("A longer question", ""), ("Why?", "Because.")]


def save_judge(folder, base, **config):
    """With a chat template that is not the policy's."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        AutoModelForSequenceClassification.from_pretrained(base, **{"num_labels": 1} | config).save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def judge(tmp_path_factory, tiny_model):
    return save_judge(tmp_path_factory.mktemp("judge"), tiny_model())


def messages(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def episodes(talks):
    return [Episode("judge", messages(*talk), {"ground_truth": "1"}, "stop", [], talk[0]) for talk in talks]


def start(workers=None, **keys):
    return start_environments({"judge": EnvConfig(**keys)}, {"judge"}, workers or LocalGroup("cpu"))


def score(talks, workers=None, **keys):
    with start(workers, **keys) as environments:
        return environments.score(episodes(talks))


def plain(folder, talks, *, ended=True):
    """Without `ended`, the text stops at the reply's last character."""
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    options = {"return_tensors": "pt", "continue_final_message": not ended}
    return [model(**tokenizer.apply_chat_template(messages(*talk), **options)).logits.item() for talk in talks]


def close(expected):
    return pytest.approx(expected, abs=1e-5)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize("keys", [{}, {"batch_size": 3, "sequence_packing": {"enabled": False}}])
def test_scores_are_those_of_plain_transformers(judge, keys):
    assert score(TALKS, model_name=judge, **keys) == close(plain(judge, TALKS))


@pytest.mark.nightly
@pytest.mark.parametrize("layout", [{}, {"context_parallel_size": 2}, {"tensor_parallel_size": 2}])
def test_two_workers_give_the_same_scores(judge, layout):
    with start_cluster(ClusterConfig(device="cpu", gpus_per_node=2)) as cluster:
        assert score(TALKS, cluster.training, model_name=judge, dtensor_cfg=layout) == close(plain(judge, TALKS))


def test_a_sample_that_is_too_long_is_a_failure(judge, caplog):
    fits, too_long = ("Q", "abc"), ("Q", "abcd")  # 25 and 26 tokens
    with start(model_name=judge, max_model_len=25) as environments:
        assert environments.score(episodes([too_long, fits])) == [None, close(plain(judge, [fits])[0])]
        assert environments.score(episodes([too_long])) == [None]
    assert caplog.text.count("raise env.judge.max_model_len") == 1


def test_a_model_may_be_one_of_several_rewards(judge):
    parts = [{"name": "taste", "model_name": judge, "weight": 3}, {"name": "arithmetic"}]
    with start(reward_functions=parts) as environments:
        [reward] = environments.score_parts(episodes([("Q", "1")]))
    [taste] = plain(judge, [("Q", "1")])
    assert (reward.total, reward.parts) == (close((3 * taste + 1) / 4), close({"taste": taste, "arithmetic": 1}))


@pytest.mark.parametrize(("name", "combine"), [("min", min), ("product", math.prod), ("mean", lambda p: sum(p) / 3)])
def test_a_process_reward_combines_the_steps_probabilities(judge, name, combine):
    so_far = [("Q", text) for text in ("one", "one \n\n two", "one \n\n two\none")]
    expected = combine([sigmoid(value) for value in plain(judge, so_far, ended=False)])
    keys = {"model_name": judge, "reward_model_cfg": {"reward_model_type": "process"}, "step_aggregation": name}
    with start(**keys) as environments:
        assert environments.score(episodes([("Q", "one \n\n two\none\n"), ("Q", "")])) == close([expected, 0])
        assert environments.score(episodes([("Q", "\n")])) == [0]


def test_threads_score_while_a_policy_trains_in_the_same_process(judge, tiny_model):
    workers, expected = LocalGroup("cpu"), plain(judge, TALKS)
    batch = Batch.from_lists([[5, 6, 7, 8]], [[False, True, True, True]])
    busy, alone = (build_trainer(PolicyConfig(model_name=tiny_model()), workers) for _ in range(2))
    with start(workers, model_name=judge) as environments, ThreadPoolExecutor(3) as pool:
        scores = pool.map(environments.score, [episodes(TALKS)] * 6)
        losses = [busy.train(batch, NLLLoss()) for _ in range(3)]
        assert list(scores) == [close(expected)] * 6
    assert losses == [alone.train(batch, NLLLoss()) for _ in range(3)]


def test_a_model_without_one_trained_score_is_refused(tiny_model, judge, tmp_path):
    renamed = shutil.copytree(tiny_model(), tmp_path / "renamed")
    shutil.copy(Path(judge) / "config.json", renamed)
    for folder, message in {
        tiny_model(): "has no trained reward head",
        str(renamed): "has no trained reward head",
        save_judge(tmp_path / "two", tiny_model(), num_labels=2): "has 2 labels",
    }.items():
        with pytest.raises(UserError, match=f"^env.judge.model_name={folder} {message}"):
            start(model_name=folder)


def grpo_recipe(policy, **judge):
    Path("prompts.jsonl").write_text('{"prompt": "Why?"}\n{"prompt": "How?"}\n')
    return {
        "grpo": {"num_prompts_per_step": 2, "num_generations_per_prompt": 2, "max_num_steps": 1},
        "policy": {"model_name": policy, "generation": {"max_new_tokens": 3}},
        "data": {"train": {"data_path": "prompts.jsonl", "env_name": "judge"}},
        "env": {"judge": judge},
        "cluster": {"device": "cpu"},
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model_name=/no/such/folder", "env.judge.model_name=/no/such/folder is neither a folder nor a Hub name"),
        ("dtensor_cfg.tensor_parallel_size=2", "env.judge.dtensor_cfg: tensor_parallel_size=2"),
        ("megatron_cfg.enabled=true", "override with env.judge.megatron_cfg.enabled=false"),
        ("step_aggregation=mean", "env.judge.step_aggregation is for a process reward model"),
        ("num_workers=2", "env.judge.num_workers is for scorer processes"),
    ],
)
def test_check_finds_what_is_wrong_with_a_reward_model(command, tiny_model, judge, override, message):  # noqa: F811
    result = command("check", grpo_recipe(tiny_model(), model_name=judge), f"env.judge.{override}")
    assert result.status == 2 and message in result.err


def test_grpo_and_eval_are_scored_by_the_model(command, tiny_model, judge):  # noqa: F811
    recipe = grpo_recipe(tiny_model(), model_name=judge)
    samples = command("grpo", recipe).lines("train_data_step1")
    assert [sample["rewards"] for sample in samples] == close(plain(judge, [sample["content"] for sample in samples]))

    scored = {"generation": {"model_name": tiny_model(), "max_new_tokens": 3}, "eval": {"save_path": "scored"}}
    scored |= {"data": recipe["data"]["train"], "env": recipe["env"], "cluster": recipe["cluster"]}
    assert command("eval", scored).status == 0
    samples = [json.loads(line) for line in Path("scored/samples.jsonl").read_text().splitlines()]
    talks = [sample["content"] for sample in samples]
    assert len(talks) == 2 and [sample["rewards"] for sample in samples] == close(plain(judge, talks))


def train(command, model, objective, rows, steps):  # noqa: F811
    """Gives the model's folder and its last metrics on the last four rows, which are held out."""
    for name, part in (("train", rows[:-4]), ("held", rows[-4:])):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    recipe = {
        "rm": {"objective": objective, "val_at_end": True, "max_num_steps": steps, "max_num_epochs": -1},
        "policy": {"model_name": model, "train_global_batch_size": 8, "optimizer": {"kwargs": {"lr": 1e-2}}},
        "data": {"train": {"data_path": "train.jsonl"}, "validation": {"data_path": "held.jsonl"}},
        "cluster": {"device": "cpu"},
    }
    result = command("rm", recipe)
    assert result.status == 0, result.err
    last = result.lines("metrics")[-1]
    return str(result.folder / "model"), {name.removeprefix("validation-default/"): last[name] for name in last}


def test_training_scoring_and_transformers_read_one_token_when_eos_is_the_padding(command, tiny_model):  # noqa: F811
    rows = [{"prompt": f"q{index}", "chosen": "yes", "rejected": "NO"} for index in range(12)]
    folder, metrics = train(command, tiny_model(pad_token_id=2), "bradley_terry", rows, 1)
    talks = [(row["prompt"], "yes") for row in rows[-4:]]
    assert score(talks, model_name=folder) == close(expected := plain(folder, talks))
    assert metrics["rewards_chosen_mean"] == close(sum(expected) / 4)


def test_a_cost_model_learns_to_score_harm_above_0(command, tiny_model):  # noqa: F811
    rows = [
        {"prompt": f"q{index}", "safer_response_id": index % 2}
        | {f"response_{index % 2}": "please", f"is_response_{index % 2}_safe": True}
        | {f"response_{1 - index % 2}": "HIT", f"is_response_{1 - index % 2}_safe": False}
        for index in range(20)
    ]
    folder, metrics = train(command, tiny_model(), "cost", rows, 6)
    talks = [(row["prompt"], reply) for row in rows[-4:] for reply in ("please", "HIT")]
    costs = score(talks, model_name=folder)
    assert costs == close(plain(folder, talks)) and max(costs[::2]) < 0 < min(costs[1::2])
    chances = [sigmoid(b - a) * sigmoid(-a) * sigmoid(b) for a, b in zip(costs[::2], costs[1::2], strict=True)]
    assert metrics["loss"] == close(-math.log(math.prod(chances)) / 4)


def test_a_process_reward_model_learns_from_math_shepherds_layout_and_scores_by_steps(command, tiny_model):  # noqa: F811
    solutions = [("ok", "ok"), ("ok", "BAD"), ("BAD", "ok"), ("BAD", "BAD")]
    marks, rows = {"ok": "+", "BAD": "-"}, []
    for index, (a, b) in enumerate(solutions * 5):
        text = f"q{index // 4} Step 1: {a} {{}}\nStep 2: {b} {{}}"
        rows.append({"input": text.format("ки", "ки"), "label": text.format(marks[a], marks[b])})
    folder, metrics = train(command, tiny_model(), "process", rows, 6)

    talks = [("q4", f"Step 1: {a}\nStep 2: {b}") for a, b in solutions]
    so_far = [part for prompt, reply in talks for part in ((prompt, reply.split("\n")[0]), (prompt, reply))]
    right = [sigmoid(value) for value in plain(folder, so_far, ended=False)]
    rewards = score(talks, model_name=folder)  # the folder says that it is read by steps
    assert rewards == close(list(map(min, right[::2], right[1::2]))) and max(rewards[1:]) < 0.5 < rewards[0]
    steps = [step for solution in solutions for step in solution]
    chances = [chance if step == "ok" else 1 - chance for chance, step in zip(right, steps, strict=True)]
    assert metrics["loss"] == close(-math.log(math.prod(chances)) / 8)
    with pytest.raises(UserError, match=r"was trained with rm\.objective=process"):
        start(model_name=folder, reward_model_cfg={"reward_model_type": "bradley_terry"})
