"""Built-in rewards on the replies of reasoning models, from the sampled ids on."""

import shutil

import pytest

from nemo_rl.config.schema.env import EnvConfig
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.data.examples import Prompt
from nemo_rl.environments.registry import Environments
from nemo_rl.environments.thinking import without_thinking
from nemo_rl.generation.interface import Completion, Sampling
from nemo_rl.rollouts.episodes import EpisodeRunner
from tests import tiny


def play(env, replies, *, ending="a:", special=(), config=None, **columns):
    """Score these replies to a prompt with this ending, under a tokenizer with these further special tokens."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)

    class Says:
        def generate(self, requests, sampling, on_result):
            sampled = [tokenizer.encode(f"{reply}<eos>") for reply in replies]
            on_result(0, [Completion(ids, [0.0] * len(ids), "stop") for ids in sampled])

    ids = tokenizer.encode(f"<bos>u:Use <think> first.<eos>{ending}")
    prompt = Prompt(ids, [{"role": "user", "content": "Q"}], columns, env, "rows.jsonl:1")
    with Environments({env: EnvConfig(**config or {})}, {env}) as environments:
        runner = EpisodeRunner(PolicyConfig(model_name="tiny"), Says(), environments, tokenizer)
        return runner.sample([prompt], [range(len(replies))], Sampling())()


def rewards(*arguments, **keys):
    return play(*arguments, **keys).batch.samples["rewards"].tolist()


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("7", "7"),
        ("<think>5</think>7", "7"),
        ("5</think>6</think>7", "7"),
        ("Well. <think>5", "Well. "),
        ("<think>5</think>7<think>5", "7"),
        ("7<think>5</think>\n", "7"),
        ("5</think>", ""),
        ("<think>5</think>7<think>5</think>", "7"),
        ("<think>5</think>7\n<reasoning>5</reasoning>\n", "7\n"),
        ('<think>"5"</think>7', "7"),
        ('print("<think>", "</think>")', 'print("<think>", "</think>")'),
    ],
)
def test_the_answer_is_what_is_outside_the_thinking(reply, answer):
    assert without_thinking(reply) == answer


@pytest.mark.parametrize(
    ("env", "config", "right", "wrong", "row"),
    [
        ("arithmetic", {}, "7", "5", {"ground_truth": "7"}),
        ("math", {"verifier_type": "english_multichoice"}, "Answer: B", "Answer: C", {"ground_truth": "B"}),
        ("math", {"math_verify_impl": "dapo_math_verify"}, "Answer: 7\n", "Answer: 5\n", {"ground_truth": "7"}),
        ("countdown", {}, "<answer>3+4</answer>", "<answer>3*4</answer>", {"nums": [3, 4], "target": 7}),
        ("exact_alnum", {}, "<answer>yes</answer>", "<answer>no</answer>", {"ground_truth": "yes"}),
        pytest.param(
            *("code", {"num_workers": 1}, "```python\nprint(7)\n```\n", "```python\nprint(5)\n```\n"),
            {"input_output": {"inputs": [""], "outputs": ["7"]}},
            marks=pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap"),
        ),
    ],
)
def test_no_reward_takes_an_answer_from_thinking_that_the_prompt_opened(env, config, right, wrong, row):
    replies = [f"{wrong}</think>{right}", f"{right}</think>{wrong}", f"{right}</think>No idea.", right]
    assert rewards(env, replies, ending="a:<think>\n", config=config, **row) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("opening", "closing", "special"),
    [
        ("<think>", "</think>", ["<think>", "</think>"]),
        ("[THINK]", "[/THINK]", ["[THINK]", "[/THINK]"]),
        ("<|channel>thought\n", "<channel|>", ["<|channel>", "<channel|>"]),
        (
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"],
        ),
    ],
)
def test_markers_that_are_special_tokens_count_though_the_reply_does_not_show_them(opening, closing, special):
    replies = [f"{opening}5{closing}7", f"{opening}7{closing}Unsure.", f"{opening}7"]
    rollout = play("arithmetic", replies, special=special, ground_truth="7")
    assert rollout.batch.samples["rewards"].tolist() == [1, 0, 0]
    assert rollout.episodes[0].answer == "7" and not any(token in rollout.episodes[0].reply for token in special)


@pytest.mark.parametrize("tag", ["think", "notes"])
def test_the_format_reward_counts_a_tag_that_the_prompt_opened(tag):
    config = {"reward_functions": [{"name": "format", "kwargs": {"think_tag": tag}}]}
    replies = [f"Hm.</{tag}><answer>7</answer>", f"<answer>7</answer></{tag}>7"]
    assert rewards("mine", replies, ending=f"a:<{tag}>\n", config=config) == [1, 0.25]
    assert rewards("mine", replies, config=config) == [0.75, 0]
    assert rewards("mine", [f"<{tag}>{reply}" for reply in replies], config=config) == [1, 0.25]
