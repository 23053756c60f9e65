"""`nemo-rl eval` and `nemo-rl check`, from the command line to the saved files."""

import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file, save_file

import nemo_rl
from nemo_rl.cli.main import main
from nemo_rl.environments import registry
from nemo_rl.environments.interface import Scorer
from tests import tiny

QUESTIONS = ["one", "a second one", "3?", "and the fourth"]
NEW_TOKENS = 6


class Scripted(Scorer):
    """A row's answer lists the rewards of its samples."""

    def score(self, episodes):
        groups = itertools.groupby(episodes, lambda episode: episode.source)
        return [
            reward
            for _, group in groups
            for episode in [list(group)]
            for reward in itertools.islice(itertools.cycle(json.loads(episode[0].ground_truth())), len(episode))
        ]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, tiny_model):
    """`run(*overrides, rewards=...)` scores a tiny model in a scratch folder, and gives what it printed and left."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry.BUILT_IN, "scripted", lambda key, config: Scripted())
    numbers = itertools.count()

    def run(*overrides, rewards=([1],) * 4, command="eval"):
        rows = [{"input": text, "output": json.dumps(each)} for text, each in zip(QUESTIONS, rewards, strict=False)]
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        folder = Path(f"out{next(numbers)}")
        recipe = {
            "eval": {"save_path": str(folder)},
            "generation": {"model_name": tiny_model(), "max_new_tokens": NEW_TOKENS},
            "data": {"data_path": "rows.jsonl", "env_name": "scripted"},
            "cluster": {"device": "cpu"},
        }
        Path("eval.yaml").write_text(yaml.safe_dump(recipe))
        status = main([command, "--config", "eval.yaml", *overrides])
        found = SimpleNamespace(status=status, folder=folder, **capsys.readouterr()._asdict())
        if (folder / "results.json").exists():
            found.results = json.loads((folder / "results.json").read_text())
            found.samples = [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]
        return found

    return run


@torch.no_grad()
def assert_greedy_replies_of(model, samples, start=""):
    assert len(samples) == len(QUESTIONS)
    for question, sample in zip(QUESTIONS, samples, strict=True):
        prompt = torch.tensor([tiny.tokenizer().encode(f"{start}<bos>u:{question}<eos>a:")])
        ids = model.generate(input_ids=prompt, do_sample=False, max_new_tokens=NEW_TOKENS)
        assert sample["token_ids"] == ids[0].tolist()
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(-1, ids[0, 1:, None])[prompt.shape[1] - 1 :, 0]
        assert sample["generation_logprobs"][prompt.shape[1] :] == pytest.approx(logprobs.tolist(), abs=1e-5)


def ids_of(found):
    assert found.status == 0, found.err
    return [sample["token_ids"] for sample in found.samples]


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_moe"])
def test_greedy_samples_are_those_of_transformers(run, tiny_model, family):
    found = run(f"generation.model_name={tiny_model(family)}", "generation.temperature=0")
    assert_greedy_replies_of(tiny.plain(tiny_model(family)), found.samples)


def test_results_equal_hand_worked_values_and_failures_are_counted(run):
    rewards = [[1, 0, 0, 0], [1, 1, None, 0.5], [None] * 4, [0, None, None, None]]
    found = run("eval={num_tests_per_prompt:4,k_value:2}", "generation.num_prompts_per_step=3", rewards=rewards)
    results, metrics = found.results, found.results["metrics"]
    assert (metrics["accuracy"]["value"], metrics["accuracy"]["prompts"]) == (pytest.approx((1 / 4 + 2 / 3) / 3), 3)
    assert (metrics["pass@2"]["value"], metrics["pass@2"]["prompts"]) == ((1 / 2 + 1) / 2, 2)
    assert (results["format_version"], results["samples"], results["failed_scores"]) == (1, 16, 8)
    assert (results["accuracy_if_failures_are_wrong"], results["mean_reward"]) == (3 / 16, 3.5 / 8)
    assert [sample["rewards"] for sample in found.samples] == [reward for row in rewards for reward in row]
    assert [(s["group"], s["source"], s["correct"]) for s in found.samples[12:14]] == [
        (3, "rows.jsonl:4", False),
        (3, "rows.jsonl:4", None),
    ]
    for shown in (
        "step 2/2",
        "accuracy  0.3056",
        "pass@2    0.7500",
        "over 2 of 4 prompts",
        "8 of 16 samples could not",
    ):
        assert shown in found.out
    assert sorted(path.name for path in found.folder.iterdir()) == ["results.json", "samples.jsonl"]


def test_the_threshold_decides_what_is_correct(run):
    found = run("eval.pass_threshold=0.5", rewards=[[0.5], [0.4], [2], [-1]])
    assert [sample["correct"] for sample in found.samples] == [True, False, True, False]


def test_with_no_score_at_all_there_is_no_result(run):
    found = run(rewards=[[None]] * 4)
    assert (found.status, found.results["metrics"]["accuracy"]) == (1, None)
    assert "none of the 4 samples could be scored" in found.err


def test_samples_depend_on_the_seed_and_not_on_steps_and_a_repeated_row_stays_one_prompt(run):
    first = ids_of(run("eval.num_tests_per_prompt=4"))
    repeated = run("eval.num_tests_per_prompt=2", "data.repeat=2", "generation.num_prompts_per_step=1")
    assert ids_of(repeated) == first
    assert repeated.results["metrics"]["accuracy"]["prompts"] == 4
    other = ids_of(run("eval.num_tests_per_prompt=4", "eval.seed=1"))
    assert len({tuple(ids[-NEW_TOKENS:]) for ids in first + other}) == 32


@pytest.mark.nightly
def test_two_workers_give_the_samples_of_one(run):
    assert ids_of(run("eval.num_tests_per_prompt=2", "cluster.gpus_per_node=2")) == ids_of(
        run("eval.num_tests_per_prompt=2")
    )


def test_a_users_reward_scores_a_datasets_test_split(run):
    Path("set").mkdir()
    for split, answers in (("train", "7"), ("test", "1134")):
        Path(f"set/{split}.jsonl").write_text("".join(f'{{"input": "q", "output": "{n}"}}\n' for n in answers))
    Path("mine.py").write_text("def ones(ground_truth, **_):\n    return [float(n == '1') for n in ground_truth]\n")
    found = run("data={data_path:set,env_name:mine}", "env.mine.reward_function=mine.py:ones")
    assert (found.results["prompts"], found.results["metrics"]["accuracy"]["value"]) == (4, 0.5)


def test_a_prompt_that_is_too_long_is_counted_and_the_notice_names_the_eval_key(run):
    found = run("generation.max_total_sequence_length=12")
    assert (found.results["prompts"], found.results["dropped_rows"]) == (2, 2)
    assert "raise generation.max_total_sequence_length=12" in found.out
    assert "over 2 of 4 prompts" in found.out


def test_earlier_results_are_not_overwritten(run):
    first = run()
    second = run(f"eval.save_path={first.folder}", rewards=[[0]] * 4)
    assert (second.status, json.loads((first.folder / "results.json").read_text())) == (2, first.results)
    assert "already holds results.json" in second.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["eval.k_value=2"], "eval.k_value=2 needs 2 samples"),
        (["eval.num_tests_per_prompt=2", "generation.temperature=0"], "would all be the same"),
        (["eval.save_path=rows.jsonl/x"], "eval.save_path=rows.jsonl/x cannot be written"),
        (["data.data_path=data.train.jsonl"], "Error: data.data_path=data.train.jsonl: there is no file"),
        (["data.input_key=absent"], " data.input_key=absent, but the columns are"),
        (["data.input_key=input", "data.problem_key=output"], "keep one"),
        (["data.env_name=maths"], "did you mean math?"),
        (["generation.model_name=."], "Error: generation.model_name=. has no config.json"),
        (["generation.stop_token_ids=[999]"], "Error: generation.stop_token_ids has 999"),
    ],
)
def test_a_mistake_is_named_by_the_eval_recipes_own_key(run, overrides, message):
    found = run(*overrides)
    assert found.status == 2
    assert message in found.err


def test_a_tied_weight_is_found_under_either_name_and_a_missing_one_is_refused(run, tiny_model):
    file = Path(shutil.copytree(tiny_model("qwen2"), "copy")) / "model.safetensors"
    tensors = load_file(file)
    embedding = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {"lm_head.weight": embedding}, file)
    found = run("generation.model_name=copy", "generation.temperature=0")
    assert_greedy_replies_of(tiny.plain(tiny_model("qwen2")), found.samples)
    save_file(tensors, file)
    assert "its files lack model.embed_tokens.weight" in run("generation.model_name=copy").err


def test_check_describes_an_evaluation_and_reports_all_problems_at_once(run):
    found = run("data.num_workers=2", command="check")
    assert found.status == 0 and not found.folder.exists()
    for shown in ("1 sample(s) for each prompt", "<bos>u:one<eos>a:", "KV cache", "data.num_workers"):
        assert shown in found.out
    mistakes = ["eval.sed=1", "eval.k_value=3", "data.data_path=absent.jsonl", "data.env_name=maths"]
    assert "has 4 problems" in run(*mistakes, command="check").err
    assert "rollout_workers=2 is for training" in run("cluster.rollout_workers=2", command="check").err


def train(base, *overrides, command="sft", data="{data_path:train.jsonl}"):
    row = {"input": "one", "output": "two", "chosen": "two", "rejected": "three"}
    Path("train.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    recipe = {
        command: {"max_num_steps": 1},
        "policy": {"model_name": base, "train_global_batch_size": 2, "optimizer": {"kwargs": {"lr": 0.02}}},
        "checkpointing": {"enabled": True, "checkpoint_dir": "saved"},
        "logger": {"tensorboard_enabled": False},
        "cluster": {"device": "cpu"},
    }
    Path("train.yaml").write_text(yaml.safe_dump(recipe))
    assert main([command, "--config", "train.yaml", f"data.train={data}", *overrides]) == 0


def test_a_checkpoint_is_scored_with_its_own_template_and_end_tokens_and_without_its_base(run, tiny_model):
    base = shutil.copytree(tiny_model("qwen2"), "base")
    Path("base/generation_config.json").write_text(json.dumps({"eos_token_id": list(range(2, tiny.VOCABULARY, 2))}))
    Path("marked.jinja").write_text("{{ mark }}" + tiny.TEMPLATE)
    template = "policy.tokenizer={chat_template:marked.jinja,chat_template_kwargs:{mark:X}}"
    train(base, template, "policy.optimizer.kwargs.lr=1e-3")
    shutil.rmtree(base)
    found = run("generation={model_name:saved/step_1,temperature:0}", "tokenizer.name=${generation.model_name}")
    assert_greedy_replies_of(tiny.plain("logs/exp_001/model"), found.samples, start="X")
    assert any(sample["finish_reason"] == "stop" and sample["token_ids"][-1] != 2 for sample in found.samples)

    assert "name one of step_1 in it" in run("generation.model_name=saved").err
    Path("saved/step_1/config.yaml").write_text("")
    assert "config.yaml has 0 bytes" in run("generation.model_name=saved/step_1").err


def test_a_lora_checkpoint_gives_the_replies_of_peft(run, tiny_model):
    train(tiny_model(), "policy.dtensor_cfg.lora_cfg.enabled=true")
    assert main(["export", "saved/step_1", "adapter"]) == 0
    found = run("generation={model_name:saved/step_1,temperature:0}")
    assert_greedy_replies_of(PeftModel.from_pretrained(tiny.plain(tiny_model()), "adapter"), found.samples)
    assert ids_of(found) != ids_of(run("generation.temperature=0"))
    assert ids_of(found) == ids_of(run("generation={model_name:adapter,temperature:0}"))


def test_a_reward_model_is_refused(run, tiny_model):
    train(tiny_model("qwen2"), command="rm")
    for name in ("saved/step_1", "logs/exp_001/model"):
        assert f"generation.model_name={name} is a reward model" in run(f"generation.model_name={name}").err


def test_held_out_rows_are_those_that_training_validates_on(run, tiny_model):
    data = "{dataset_name:arithmetic,split_validation_size:5}"
    small = "grpo={num_prompts_per_step:1,num_generations_per_prompt:2,val_at_end:true}"
    train(tiny_model(), small, "policy.generation.max_new_tokens=2", command="grpo", data=data)
    validated = Path("logs/exp_001/val_data_step1.jsonl").read_text().splitlines()
    found = run("~data", f"data={data}", "eval.seed=7")
    assert [sample["content"][0] for sample in found.samples] == [json.loads(line)["content"][0] for line in validated]


def test_compared_models_give_their_own_samples_and_the_difference_of_their_scores(run, tiny_model, monkeypatch):
    names, two = [tiny_model(), tiny_model("qwen2")], "eval.num_tests_per_prompt=2"
    alone = [run(f"generation.model_name={name}", two) for name in names]
    by_row = [[[1, 0], [1, 1]], [[0, 0], [1, 0]], [[1, 1], [1, 1]], [[1, 1], [None, None]]]  # for each model in turn
    rewards = {question: iter(own) for question, own in zip(QUESTIONS, by_row, strict=False)}
    monkeypatch.setattr(Scripted, "score", lambda self, episodes: next(rewards[episodes[0].messages[0]["content"]]))
    found = run(f"generation.model_name=[{','.join(names)}]", "tokenizer.name=${generation.model_name}", two)
    assert ids_of(found) == ids_of(alone[0]) + ids_of(alone[1])
    assert [(s["model"], s["group"]) for s in found.samples] == [(name, n // 2) for name in names for n in range(8)]
    assert set(found.results) == {"format_version", "models", "differences", "recipe"}
    assert [set(own) | {"format_version", "recipe"} for own in found.results["models"]] == [set(alone[0].results)] * 2
    assert [own["metrics"]["accuracy"]["value"] for own in found.results["models"]] == pytest.approx([5 / 8, 5 / 6])
    [difference] = found.results["differences"]
    accuracy = difference["metrics"]["accuracy"]
    assert (difference["baseline"], difference["model"]) == tuple(names)
    assert (accuracy["value"], accuracy["prompts"]) == (pytest.approx(1 / 3), 3)  # of 0.5, 0.5 and 0
    assert "accuracy  +0.3333" in found.out and "over 3 of 4 prompts: no clear difference" in found.out


def test_a_row_that_one_model_cannot_take_is_left_out_for_all(run, tiny_model):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "xxxx" + tokenizer.chat_template
    tokenizer.save_pretrained(shutil.copytree(tiny_model(), "wordy"))
    longest = len(tiny.tokenizer().encode(f"<bos>u:{QUESTIONS[1]}<eos>a:"))
    keys = [f"generation.model_name=[{tiny_model()},wordy,{tiny_model()}]", f"data.max_input_seq_length={longest + 2}"]
    found = run(*keys)
    assert [sample["source"] for sample in found.samples] == ["rows.jsonl:1", "rows.jsonl:3"] * 3
    assert [own["dropped_rows"] for own in found.results["models"]] == [2] * 3
    assert ids_of(found)[:2] == ids_of(found)[4:]
    assert "2 of 4 rows cannot be used with wordy" in found.out
    checked = run(*keys, command="check").out
    assert "Model 2 of 3: wordy" in checked and "2 rows can be used with every model" in checked


@pytest.mark.parametrize("command", ["eval", "check"])
def test_every_compared_model_is_checked_before_any_is_scored(run, tiny_model, command):
    found = run(f"generation.model_name=[{tiny_model()},.]", command=command)
    assert found.status == 2 and "generation.model_name=. has no config.json" in found.err
    assert not found.folder.exists()
    assert "generation.model_name=[]" in run("generation.model_name=[]", command=command).err


def test_the_api_compares_a_list_of_names_and_counts_steps_on(run, tiny_model):
    assert run(command="check").status == 0
    steps, models = [], [Path(tiny_model()), tiny_model()]
    results = nemo_rl.evaluate("eval.yaml", model=models, on_step=lambda step, _: steps.append(step))
    assert steps == [1, 2] and results["differences"][0]["metrics"]["accuracy"]["value"] == 0
