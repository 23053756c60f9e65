"""Times a rollout of 512 episodes that each wait a second for a tool, against the same rollout with no wait.

    uv run benchmarks/waiting.py

Each episode has two replies of one token from a tiny random model, so that little else takes time. If the episodes took
turns, waiting would add 512 s.
"""

import tempfile
import time
from typing import Any

import openai

import nemo_rl
from nemo_rl.environments.interface import EnvironmentReturn, MessageLog

EPISODES = 512
CLIENT = openai.OpenAI(api_key="unset")  # one for each episode would load the certificates 512 times


def rows() -> list[dict[str, Any]]:
    return [{"prompt": "Hello", "seconds": seconds} for seconds in (0, 0, 1)]  # the first step warms up


def agent(row: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    messages: list[Any] = [{"role": "user", "content": row["prompt"]}]
    messages.append(client.chat.completions.create(model=model, messages=messages).choices[0].message)
    time.sleep(row["seconds"])
    client.chat.completions.create(model=model, messages=[*messages, {"role": "user", "content": "Go on"}])
    return 0


class Environment:
    def step(self, logs: list[MessageLog], metadata: list[Any]) -> EnvironmentReturn[Any]:
        ended = len(logs[0]) > 2
        time.sleep(0 if ended else metadata[0]["seconds"])
        return EnvironmentReturn([{"role": "user", "content": "Go on"}], metadata, [None], [0.0], [ended])


def main() -> None:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM  # here, since the agent imports this file

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    kinds = {"agent": {"agent": f"{__file__}:agent"}}
    kinds["class"] = {"class_path": f"{__file__}:Environment", "max_concurrency": EPISODES}
    lines = []
    for name, environment in kinds.items():
        with tempfile.TemporaryDirectory() as folder:
            recipe = {
                "grpo": {"num_prompts_per_step": 1, "num_generations_per_prompt": EPISODES, "max_rollout_turns": 2},
                "loss_fn": {"reference_policy_kl_penalty": 0},
                "policy": {"generation": {"max_new_tokens": 1}},
                "data": {"shuffle": False, "train": {"dataset_name": f"{__file__}:rows", "env_name": "waits"}},
                "env": {"waits": environment},
                "logger": {"log_dir": folder},
            }
            run = nemo_rl.train(recipe, model=model, tokenizer=tokenizer)
            assert run and set(run.metrics["train/mean_turns"].values()) == {2}
            _, without, waiting = run.metrics["timing/train/generation"].values()
        lines.append(f"{name}: {without:.1f} s with no wait, {waiting:.1f} s with it, ratio {waiting / without:.2f}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
