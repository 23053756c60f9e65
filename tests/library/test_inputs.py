"""Whole runs on objects, against the same runs on files."""

import asyncio
import functools
import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import pytest
import torch
from PIL import Image

import nemo_rl
from nemo_rl.config.schema.recipe import GRPORecipe
from nemo_rl.environments.interface import EnvironmentReturn
from nemo_rl.environments.registry import Environments
from nemo_rl.library.inputs import PassedObjects
from tests import tiny, tiny_vision
from tests.library.runs import CONFIG, EVAL, ROWS, SAVING, config, letters, records, untimed, write_rows

SFT = {"sft": {"max_num_steps": 2}, "logger": CONFIG["logger"], "cluster": CONFIG["cluster"]}
SFT["policy"] = {"train_global_batch_size": 2, "optimizer": {"kwargs": {"lr": 1e-2}}}


def changed(folder):
    model = tiny.plain(folder)
    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    return model


def test_objects_train_as_their_files_do_and_are_left_unchanged(tiny_model):
    model, tokenizer, calls, steps = changed(tiny_model()), tiny.tokenizer(), [], {}
    tokenizer.chat_template = tiny.TEMPLATE.replace("a:{%", "answer:{%")
    model.save_pretrained("files"), tokenizer.save_pretrained("files")
    lock = threading.Lock()  # which cannot be pickled

    def counted(completions):
        with lock:
            calls.append(len(completions))
        return letters(completions)

    ours = nemo_rl.train(
        config(grpo={"val_at_end": True}, loss_fn={"reference_policy_kl_penalty": 0.1}),
        model=model,
        tokenizer=tokenizer,
        train_dataset=datasets.Dataset.from_list(ROWS[3:]),
        eval_dataset=ROWS[:3],
        reward=counted,
        on_step=steps.__setitem__,
    )
    data = {"train": {"data_path": write_rows(ROWS[3:])}, "validation": {"data_path": write_rows(ROWS[:3], "v.jsonl")}}
    env = {"mine": {"reward_function": "tests.algorithms.rewards.letters"}}
    theirs = nemo_rl.train(
        config(grpo={"val_at_end": True}, env=env, data=data | {"default": {"env_name": "mine"}}),
        *("policy.model_name=files", "loss_fn.reference_policy_kl_penalty=0.1"),
    )
    assert untimed(ours) == untimed(theirs) and ours.metrics["train/kl_penalty"][2] > 0
    assert calls == [8, 8, 3] and list(steps) == [1, 2]
    assert steps[2] == {name: values[2] for name, values in ours.metrics.items()}
    start, trained = tiny.plain("files").state_dict(), tiny.plain(ours.model).state_dict()
    assert all(
        value.equal(start[name]) and not value.equal(trained[name]) for name, value in model.state_dict().items()
    )
    assert sorted(path.name for path in Path("logs").iterdir()) == ["exp_001", "exp_002"]

    seen = []
    results = nemo_rl.evaluate(
        EVAL, model=model, tokenizer=tokenizer, eval_dataset=ROWS, reward=letters, on_step=lambda *own: seen.append(own)
    )
    expected = nemo_rl.evaluate(EVAL, model="files", eval_dataset=write_rows(ROWS), reward=letters)
    assert results["mean_reward"] == expected["mean_reward"] == seen[-1][1]["reward"] > 0


@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_models_in_memory_are_compared_with_each_other_and_with_folders(tiny_model, own_tokenizer):
    folders = [tiny_model(), tiny_model(seed=1), tiny_model("qwen3")]
    given = {"eval_dataset": ROWS, "reward": letters, "tokenizer": tiny.tokenizer() if own_tokenizer else None}
    ours = nemo_rl.evaluate(EVAL, model=[folders[0], *map(tiny.plain, folders[1:])], **given)
    theirs = nemo_rl.evaluate(EVAL, model=folders, **given)
    means = [own["mean_reward"] for own in theirs["models"]]
    assert [own["mean_reward"] for own in ours["models"]] == means and len(set(means)) > 1
    differences = [own["metrics"]["mean_reward"]["value"] for own in ours["differences"]]
    assert differences == pytest.approx([mean - means[0] for mean in means[1:]])


def test_a_lora_run_resumes_only_on_its_own_base_and_outlives_the_object(tiny_model, caplog):
    train = functools.partial(nemo_rl.train, SFT, *SAVING, "policy.dtensor_cfg.lora_cfg.enabled=true")
    model = changed(tiny_model())
    train("sft.max_num_steps=1", model=model, train_dataset=ROWS)
    with pytest.raises(nemo_rl.UserError, match=r"has finished.*train_dataset_\w+.*it was"):
        train("sft.max_num_steps=1", model=model, train_dataset=ROWS[::-1])
    with pytest.raises(nemo_rl.UserError, match=r"differs from what \S+step_1 started from"):
        train(model=tiny.plain(tiny_model()), train_dataset=ROWS)
    caplog.clear()
    run = train(model=model, train_dataset=ROWS)
    assert [line for line in caplog.messages if "Changed" in line] == [
        "Changed since the checkpoint: sft.max_num_steps, from 1 to 2"
    ]
    assert list(run.metrics["train/loss"]) == [1, 2] and len(list(Path("results/checkpoints").glob("base_*"))) == 1

    del model
    gc.collect()
    moved = Path("results/checkpoints").rename("moved") / "step_2"
    exported, final = tiny.plain(nemo_rl.export(moved, "out", merge=True)), tiny.plain(run.model)
    torch.testing.assert_close(exported.state_dict(), final.state_dict())
    assert exported.model.norm.weight.equal(changed(tiny_model()).model.norm.weight)
    scores = [nemo_rl.evaluate(EVAL, model=own, eval_dataset=ROWS, reward=letters) for own in (moved, final)]
    assert scores[0]["mean_reward"] == scores[1]["mean_reward"] > 0


def test_it_runs_off_the_main_thread_under_an_event_loop_with_an_async_reward(tiny_model):
    loops = set()

    async def reward(completions):
        loops.add(asyncio.get_running_loop())
        return await asyncio.sleep(0, letters(completions))

    async def cell():
        return nemo_rl.train(CONFIG, *SAVING, model=tiny_model(), train_dataset=ROWS, reward=reward)

    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(asyncio.run, cell()).result()
    samples = records(run, "train_data_step2")
    assert [own["rewards"] for own in samples] == letters([own["content"][-1] for own in samples]) and len(loops) == 1


@pytest.mark.parametrize("process", [{}, {"num_workers": 1}], ids=["driver", "scorer process"])
def test_a_reward_gets_trls_arguments_and_a_list_is_summed(tiny_model, process):
    def progress(prompts, completions, **kwargs):
        state = kwargs["trainer_state"]
        kwargs["log_metric"]("epoch", state.epoch), kwargs["log_extra"]("asked", prompts)
        return [state.global_step / state.max_steps] * len(completions)

    def odd_only(answer, completions):
        return [len(reply) if int(truth) % 2 else None for truth, reply in zip(answer, completions, strict=True)]

    given = config(env={"reward": process}, data={"shuffle": False})
    rewards = {"reward": [progress, odd_only], "reward_weights": [2, -3]}
    run = nemo_rl.train(given, model=tiny_model(), train_dataset=ROWS, **rewards)
    samples = records(run, "train_data_step2")
    assert [own["rewards"] for own in samples] == [1] * 4 + [1 - 3 * len(own["content"][-1]) for own in samples[4:]]
    assert [own["extra"] for own in samples] == [{"asked": "0 + 2?"}] * 4 + [{"asked": "0 + 3?"}] * 4
    assert (run.metrics["train/logged/epoch"], run.metrics["train/reward/progress"]) == (
        {1: 0, 2: 1 / 8},
        {1: 0, 2: 0.5},
    )


@pytest.mark.nightly
def test_images_in_memory_train_as_their_files_do(tiny_vlm):
    files = [tiny_vision.picture(seed) for seed in range(4)]
    for index, file in enumerate(files):
        Path(f"{index}.png").write_bytes(file)
    rows = [{"prompt": "What?", "completion": str(index), "image": f"{index}.png"} for index in range(4)]
    folder = tiny_vlm("gemma3")
    expected = nemo_rl.train(SFT, "policy.is_vlm=true", model=folder, train_dataset=write_rows(rows))
    rows = [row | {"image": Image.open(io.BytesIO(file))} for row, file in zip(rows, files, strict=True)]
    for dataset in (rows, datasets.Dataset.from_list(rows)):
        assert untimed(nemo_rl.train(SFT, model=tiny_vision.plain(folder), train_dataset=dataset)) == untimed(expected)


def test_a_model_that_its_files_would_not_describe_is_refused(tiny_model):
    import peft

    adapted = peft.get_peft_model(tiny.plain(tiny_model()), peft.LoraConfig(target_modules=["q_proj"]))
    patched, unnamed = tiny.plain(tiny_model()), type(adapted.get_base_model())(adapted.config)
    patched.model.norm, unnamed.name_or_path = type("Mine", (torch.nn.Module,), {"__module__": __name__})(), ""
    for model, message in [
        (adapted, "merge_and_unload"),
        (patched, "model.model.norm is a Mine"),
        (unnamed, "tokenizer="),
    ]:
        with pytest.raises(nemo_rl.UserError, match=message):
            nemo_rl.train(SFT, model=model, train_dataset=ROWS)
    assert nemo_rl.train(SFT, model=adapted.merge_and_unload(), train_dataset=ROWS).model


def test_a_row_that_is_wrong_is_named_by_its_index(tiny_model):
    with pytest.raises(nemo_rl.UserError, match=r"train_dataset\[16\]: a row must be a dict"):
        nemo_rl.train(SFT, model=tiny_model(), train_dataset=[*ROWS, "text"])


def test_trls_own_rewards_give_what_they_give_when_called_directly(tiny_model):
    trl = pytest.importorskip("trl.rewards")
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}], "solution": row["answer"]} for row in ROWS]
    rewards = [trl.accuracy_reward, trl.think_format_reward, trl.get_soft_overlong_punishment(40, 30)]
    rewards += [trl.get_repetition_penalty_reward(1), trl.get_cosine_scaled_reward(40)]
    rewards.append(functools.partial(trl.reasoning_accuracy_reward, reasoning_delimiters=["e"]))
    given = config(data={"shuffle": False}, grpo={"max_num_steps": 1}, policy={"generation": {"max_new_tokens": 32}})
    run = nemo_rl.train(given, model=tiny_model(), train_dataset=rows, reward=rewards)
    samples = records(run, "train_data_step1")
    arguments = {
        "completions": [[{"role": "assistant", "content": own["content"][-1]}] for own in samples],
        "completion_ids": [own["token_ids"][-sum(own["token_loss_mask"]) :] for own in samples],
        "solution": [rows[own["group"]]["solution"] for own in samples],
    }
    expected = torch.tensor([reward(**arguments) for reward in rewards], dtype=torch.float64).sum(0)
    assert [own["rewards"] for own in samples] == pytest.approx(expected.tolist()) and expected.std() > 0
    assert samples[0]["extra"]["solution"] == "0" and "train/reward/cosine_scaled_reward" in run.metrics


@pytest.mark.nightly
def test_the_base_of_a_final_adapter_stays_without_checkpoints(tiny_model):
    import peft

    lora = "policy.dtensor_cfg.lora_cfg.enabled=true", "checkpointing.export_adapter_only=true"
    run = nemo_rl.train(SFT, *lora, model=changed(tiny_model()), train_dataset=ROWS)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(run.model).get_base_model()
    assert loaded.model.norm.weight.equal(changed(tiny_model()).model.norm.weight)


@pytest.mark.nightly
def test_an_agent_tools_a_class_and_an_optimizer_may_be_objects(tiny_model):
    prize = 3

    def agent(row, base_url, api_key, model):
        import openai

        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        client.chat.completions.create(model=model, messages=[{"role": "user", "content": row["prompt"]}])
        return prize

    def double(number: int) -> int:
        """Doubles a number."""
        return 2 * number

    class Constant:
        def step(self, logs, metadata):
            return EnvironmentReturn([], metadata, [], [prize] * len(logs), [True] * len(logs))

    class Plain(torch.optim.SGD):
        pass

    objects = {"model": tiny_model(), "train_dataset": ROWS}
    given = config(grpo={"max_num_steps": 1}, policy={"optimizer": {"name": Plain}})
    with nemo_rl.start(given | {"env": {"mine": {"agent": agent}}}, reward=letters, **objects) as loop:
        for _ in loop:
            rewards = loop.score(samples := loop.sample())
            assert rewards.tolist() == [prize + own for own in letters(samples.completions)]
            assert loop.train(samples, advantages=rewards - rewards.mean())["grad_norm"] > 0
    run = nemo_rl.train(given | {"env": {"mine": {"class_path": Constant}}}, "data.default.env_name=mine", **objects)
    assert run.metrics["train/reward"] == {1: prize}
    with (
        PassedObjects(reward=letters, **objects).in_recipe(
            {"env": {"mine": {"tools": [double]}}}, [], GRPORecipe
        ) as own,
        Environments(own.recipe.env, {own.recipe.data.train.env_name}) as environments,
    ):
        assert environments.chats["mine"].tools[0]["function"]["description"] == "Doubles a number."


LAYOUTS = {
    "two workers": ["cluster.gpus_per_node=2", "policy.dtensor_cfg.tensor_parallel_size=2"],
    "megatron": ["policy.megatron_cfg.enabled=true"],
    "vllm": ["policy.generation.backend=vllm"],
}


@pytest.mark.nightly
@pytest.mark.parametrize("layout", LAYOUTS)
def test_objects_reach_every_layout(tiny_model, layout):
    scale = 3
    given = config(grpo={"max_num_steps": 1}, policy={"max_total_sequence_length": 64})
    with nemo_rl.start(
        given, *LAYOUTS[layout], model=changed(tiny_model()), train_dataset=ROWS, reward=letters
    ) as loop:
        for _ in loop:
            samples = loop.sample()
            assert loop.score(samples).tolist() == letters(samples.completions)
            total = float(loop.logprobs(samples).sum().sum())
            drawn = {"loss": lambda logprobs, generation_logprobs: -scale * (logprobs + generation_logprobs)}
            metrics = loop.train(samples, **drawn)
    oracle, expected = changed(tiny_model()), 0.0
    for own in records(loop.run, "train_data_step1"):
        ids, mask = torch.tensor(own["token_ids"]), torch.tensor(own["token_loss_mask"][1:])
        expected += (
            (oracle(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0] * mask).sum().item()
        )
    assert total == pytest.approx(expected, rel=1e-4)
    assert metrics["loss"] == pytest.approx(-2 * scale * expected / int(samples.lengths.sum()), rel=1e-3)
