"""A user's functions, the preference losses, epochs on one rollout, GDPO and OPD as commands, on a tiny model."""

import json
import math
import shutil

import pytest
import torch

import nemo_rl
from nemo_rl.batch import Batch
from nemo_rl.training.trainer import MeshTrainer
from tests import tiny
from tests.algorithms.test_async import CHECKPOINTS, untimed, versions  # noqa: F401
from tests.algorithms.test_relatives import METHOD, mean, recipe, reward
from tests.algorithms.test_supervised import answers, pairs, recipe_for
from tests.objectives import functions
from tests.training import oracle

OWN = f"{functions.__file__}:"
NAMES = ("logprobs", "prev_logprobs", "advantages")
TYPES = ["ipo", "hinge", "robust", "apo_zero", "apo_down", "simpo", "orpo", "kto", "apo_zero_unpaired"]


def labelled(form="completion"):
    rows = [(own["prompt"], own[side], side == "chosen") for own in pairs(17) for side in ("chosen", "rejected")]
    if form == "completion":
        return [{"prompt": prompt, "completion": reply, "label": label} for prompt, reply, label in rows]
    earlier = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
    turns = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}] for prompt, reply, _ in rows
    ]
    return [{"messages": earlier + own, "label": row[2]} for own, row in zip(turns, rows, strict=True)]


def with_parts(folder, steps=2):
    parts = [reward("letters") | {"name": "b"}, reward("early_letters") | {"name": "a"}]
    tree = recipe(folder, steps=steps) | {"env": {"mine": {"reward_functions": parts}}}
    tree["grpo"]["adv_estimator"] = {"name": "gdpo"}
    return tree


def with_teachers(folder, teachers, steps=2):
    tree = recipe(folder, steps=steps) | {"env": {}}
    tree["grpo"] |= {"adv_estimator": {"name": "opd"}, "num_generations_per_prompt": 1, "num_prompts_per_step": 4}
    rows = [{"prompt": f"q{index}", "agent_ref": {"name": "ab"[index % 2]}} for index in range(33)]
    tree["data"] = recipe_for("sft", folder, rows)["data"] | {"shuffle": False}
    nodes = {"enabled": True, "default_teacher_cfg": {"tensor_model_parallel_size": 8, "precision": "bf16"}}
    teaching = {"enabled": True, "teacher_model_by_agent_name": teachers, "non_colocated_teachers": nodes}
    return tree | {"on_policy_distillation": teaching}


def test_sft_takes_a_function_from_a_file_and_loads_a_reference_if_it_asks(command, tiny_model):
    tree, one = recipe_for("sft", tiny_model(), answers()), "sft.max_num_steps=2"
    plain, twice, held = (
        untimed(command("sft", tree, one, f"sft.loss_function={name}"))
        for name in ("null", OWN + "doubled", OWN + "anchored")
    )
    assert twice[1]["train/grad_norm"] == pytest.approx(2 * plain[1]["train/grad_norm"], rel=1e-6)
    assert twice[0]["validation/val_loss"] == pytest.approx(2 * plain[0]["validation/val_loss"], rel=1e-6)
    assert held[1]["train/loss"] == pytest.approx(plain[1]["train/loss"])
    assert held[2]["train/loss"] > held[2]["train/nll_loss"] + 0.01
    wrong = command("sft", tree, f"sft.loss_function={OWN}scalar")
    assert wrong.status == 2 and "sft.loss_function=" in wrong.err and "Traceback" not in wrong.err


def test_functions_that_spell_out_grpo_give_its_run_over_several_epochs(command, tiny_model):
    tree = recipe(tiny_model(), steps=2)
    tree["grpo"] |= {"ppo_epochs": 3, "use_leave_one_out_baseline": False, "normalize_rewards": False}
    tree["policy"]["optimizer"] = oracle.sgd(0.5)
    expected = untimed(command("grpo", tree))
    assert expected[0]["train/clipped_share"] > 0 and expected[0]["train/token_mult_prob_error"] < 1.001

    tree["loss_fn"] = {"loss_function": lambda **fields: functions.clipped(*map(fields.get, NAMES))}
    tree["grpo"]["adv_estimator"] = {"function": functions.centred}
    metrics = nemo_rl.train(tree).metrics
    for name in ("loss", "grad_norm", "reward", "probs_ratio", "logprob_drift", "token_mult_prob_error"):
        wanted = [line[f"train/{name}"] for line in expected]
        assert list(metrics[f"train/{name}"].values()) == pytest.approx(wanted, rel=1e-4, abs=1e-5), name


def test_epochs_keep_the_old_logprobs_step_the_scheduler_once_and_resume(command, tiny_model):
    tree = recipe(tiny_model(), steps=2)
    tree["policy"]["optimizer"] = oracle.sgd(0.5)
    tree["policy"]["max_grad_norm"] = None
    tree["policy"]["scheduler"] = {"name": "torch.optim.lr_scheduler.ExponentialLR", "kwargs": {"gamma": 0.5}}
    result = command("grpo", tree, "grpo.ppo_epochs=2", *CHECKPOINTS)
    lines = untimed(result)
    assert [line["train/lr"] for line in lines] == [0.5, 0.25]

    model = tiny.plain(tiny_model())
    for step, lr in ((1, 0.5), (2, 0.25)):
        samples, old = result.lines(f"train_data_step{step}"), None
        batch = Batch.from_lists(*([own[name] for own in samples] for name in ("token_ids", "token_loss_mask")))
        advantages = batch.per_token(torch.tensor([own["advantages"] for own in samples]))
        for _ in range(2):
            logprobs = oracle.logprobs(model, batch)
            old = logprobs.detach() if old is None else old
            model.zero_grad()
            functions.clipped(logprobs, old, advantages)[batch.mask].mean().backward()
            torch.optim.SGD(model.parameters(), lr=lr).step()
    torch.testing.assert_close(tiny.plain(result.folder / "model").state_dict(), model.state_dict(), atol=1e-4, rtol=0)

    shutil.rmtree(next(result.folder.parents[1].glob("**/step_2")))
    assert untimed(command("grpo", tree, "grpo.ppo_epochs=2", *CHECKPOINTS))[-1] == lines[-1]


def test_an_own_loss_learns_from_tied_groups_and_not_from_failed_scores(command, tiny_model):
    tree = recipe(tiny_model(), steps=1)
    tree["loss_fn"] = {"loss_function": lambda logprobs, rewards, entropy: rewards * logprobs + 0 * entropy}
    tree["env"] = {"mine": {"reward_function": lambda completions: [None] + [-1.0] * (len(completions) - 1)}}
    metrics = nemo_rl.train(tree).metrics
    assert metrics["train/reward_failures"][1] == 1 and 0 < metrics["train/grad_norm"][1] < math.inf


@pytest.mark.parametrize(
    ("loss_type", "rows"), [("simpo", pairs()), ("kto", pairs()), ("kto", labelled()), ("kto", labelled("messages"))]
)
def test_a_preference_is_learnt(command, tiny_model, monkeypatch, loss_type, rows):
    if loss_type == "simpo":
        monkeypatch.delattr(MeshTrainer, "reference")
    tree = recipe_for("dpo", tiny_model(), rows)
    lines = untimed(command("dpo", tree, f"dpo.loss_type={loss_type}", "dpo.max_num_steps=8"))
    first, last = ({name.partition("/")[2]: v for name, v in lines[at].items() if "valid" in name} for at in (0, -1))
    assert loss_type == "simpo" or first["loss"] == pytest.approx(0.5)
    assert last["loss"] < first["loss"] and last["rewards_chosen_mean"] > last["rewards_rejected_mean"] + 1


def test_gdpo_weighs_the_parts_in_alphabetical_order(command, tiny_model):
    tree = with_parts(tiny_model(), steps=1)
    result = command("grpo", tree, "grpo.adv_estimator.reward_weights=[0,3]", "grpo.use_leave_one_out_baseline=false")
    assert result.status == 0, result.err
    samples = result.lines("train_data_step1")
    letters = torch.tensor([sum("a" <= c <= "z" for c in own["content"][-1]) / 4 for own in samples]).view(2, 16)
    part = ((letters - letters.mean(1, keepdim=True)) / letters.std(1, keepdim=True)).flatten()
    torch.testing.assert_close(torch.tensor([own["advantages"] for own in samples]), part / part.std())


def test_gdpo_also_learns_from_an_environment_with_a_single_reward(command, tiny_model):
    tree = with_parts(tiny_model(), steps=1)
    tree["env"]["plain"] = {"reward_function": lambda completions: list(range(len(completions)))}
    for part in tree["env"]["mine"]["reward_functions"]:
        part["reward_function"] = lambda completions: [1] * len(completions)
    sets = [
        recipe_for("sft", tiny_model(), answers()[:1])["data"]["train"] | {"env_name": name} for name in tree["env"]
    ]
    tree["data"] = {"train": [own | {"split_validation_size": 0} for own in sets], "shuffle": False}
    lines = (nemo_rl.train(tree).path / "train_data_step1.jsonl").read_text().splitlines()
    advantages = [json.loads(line)["advantages"] for line in lines]
    assert advantages[:16] == pytest.approx([0] * 16, abs=1e-6) and advantages[16] < -1 < 1 < advantages[-1]


def test_asynchronous_opd_finds_the_teachers_of_stored_rollouts(command, tiny_model, versions, tmp_path):  # noqa: F811
    tree = with_teachers(tiny_model("qwen3"), {"a": tiny_model(seed=1), "b": tiny_model()}, steps=2)
    tree["grpo"]["async_grpo"], tree["loss_fn"] = {"enabled": True}, {"use_importance_sampling_correction": True}
    tree["policy"]["generation"]["colocated"] = {"enabled": False, "resources": {"gpus_per_node": 1}}
    tree["policy"]["optimizer"] = oracle.sgd(0.01)
    overrides = *CHECKPOINTS, "cluster.gpus_per_node=2", "on_policy_distillation.default_teacher_alias=a"
    unbroken = untimed(command("grpo", tree, *overrides))
    shutil.rmtree(next(tmp_path.glob("**/step_2")))
    assert untimed(command("grpo", tree, *overrides))[-1] == pytest.approx(unbroken[-1], rel=1e-4, abs=1e-6)


def test_opd_routes_each_row_to_its_teacher_and_needs_no_reward(command, tiny_model):
    teachers = {"a": tiny_model(seed=1), "b": tiny_model("qwen3")}
    result = command("grpo", with_teachers(tiny_model(), teachers, steps=1))
    (line,), gaps = untimed(result), []
    for index, own in enumerate(result.lines("train_data_step1")):
        batch = Batch.from_lists([own["token_ids"]], [own["token_loss_mask"]])
        teacher, student = (oracle.logprobs(tiny.plain(m), batch) for m in (teachers["ab"[index % 2]], tiny_model()))
        gaps += (teacher - student)[batch.mask].tolist()
    gap = sum(gaps) / len(gaps)
    assert [line["train/teacher_student_logprob_gap"], -line["train/loss"]] == pytest.approx([gap] * 2, abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "overrides", "messages"),
    [
        ("sft", [f"sft.loss_function={OWN}misspelt"], ["`ref_logprobs`", "did you mean"]),
        ("sft", ["sft.loss_function=nowhere.py:f"], ["sft.loss_function=nowhere.py:f: cannot read"]),
        ("dpo", ["dpo.simpo_gamma=1", "dpo.label_smoothing=0.1"], ["dpo.simpo_gamma is", "dpo.label_smoothing is"]),
        ("dpo", [f"dpo.loss_function={OWN}dpo", "dpo.loss_type=ipo"], ["~dpo.loss_type"]),
        (
            "dpo",
            ["dpo.loss_type=kto", "dpo.sft_loss_weight=1", "policy.train_global_batch_size=1"],
            ["~dpo.sft", "=1 has"],
        ),
        ("sft rows", ["dpo.loss_type=kto"], ["KTO needs `prompt`, `completion` and a `label`"]),
        ("grpo", [f"loss_fn.loss_function={OWN}clipped", "loss_fn.ratio_clip_max=0.3"], ["~loss_fn.ratio_clip_max"]),
        ("grpo", [f"grpo.adv_estimator.function={OWN}centred", f"{METHOD}=remax"], ["takes the place of `remax`"]),
        ("grpo", [f"{METHOD}=gdpo", "grpo.reward_scaling.enabled=true"], ["two or more parts", "the total reward"]),
        ("grpo", [f"{METHOD}=opd"], ["needs a teacher"]),
        ("grpo", ["grpo.ppo_epochs=2", "loss_fn.force_on_policy_ratio=true"], ["makes 2 optimizer steps"]),
    ],
)
def test_check_refuses(command, tiny_model, algorithm, overrides, messages):
    if algorithm == "grpo":
        tree = recipe(tiny_model())
    else:
        tree = recipe_for(
            "sft" if algorithm == "sft" else "dpo", tiny_model(), pairs() if algorithm == "dpo" else answers()
        )
    result = command("check", tree, *overrides)
    assert result.status == 2 and [text for text in messages if text not in " ".join(result.err.split())] == []


@pytest.mark.nightly
@pytest.mark.parametrize("case", [*TYPES, "own sft", "own dpo", "own grpo", "own ppo", "epochs", "gdpo", "opd"])
def test_each_runs_through_the_command_check_verify_and_a_rehearsal(command, tiny_model, case):
    folder, overrides = tiny_model(), []
    if case in TYPES or case == "own dpo":
        name, tree = "dpo", recipe_for("dpo", folder, labelled() if case in TYPES[-2:] else pairs())
        overrides = [f"dpo.loss_type={case}" if case in TYPES else f"dpo.loss_function={OWN}dpo"]
    elif case == "own sft":
        name, tree, overrides = "sft", recipe_for("sft", folder, answers()), [f"sft.loss_function={OWN}anchored"]
    elif case in ("gdpo", "opd"):
        teachers = {"a": tiny_model(seed=1), "b": folder}
        name, tree = "grpo", with_parts(folder) if case == "gdpo" else with_teachers(folder, teachers)
    else:
        tree = recipe(folder, name := "ppo" if case == "own ppo" else "grpo")
        overrides = [f"{name}.ppo_epochs=2", f"loss_fn.loss_function={OWN}anchored"]
        overrides += [f"grpo.adv_estimator.function={OWN}centred"] * (case == "own grpo")
        if case == "epochs":
            overrides[1:] = [f"{METHOD}=online_dpo", "loss_fn.reference_policy_kl_penalty=0.1"]
    overrides.append(f"{name}.max_num_steps=2")
    assert 0 < mean(untimed(command(name, tree, *overrides))[-1:], "grad_norm") < math.inf
    for verb, *flags in (["check"], ["verify"], [name, "--rehearse"]):
        result = command(verb, tree, *flags, *overrides)
        assert result.status == 0, (verb, result.err)
