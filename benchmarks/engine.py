"""Times what the built-in engine's paged cache is for, as two ratios. It takes about two minutes on a CPU.

    uv run benchmarks/engine.py

With early stops, a high `max_new_tokens` should cost no more than a low one. In an episode of several turns, a later
turn should not pay for the prompt again.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from statistics import median

from nemo_rl.cluster.quiet import silence_libraries

silence_libraries()

import torch  # noqa: E402

from nemo_rl.cluster.local import LocalGroup  # noqa: E402
from nemo_rl.config.schema.policy import PolicyConfig  # noqa: E402
from nemo_rl.data.chat.tokenizer import Tokenizer, load_tokenizer  # noqa: E402
from nemo_rl.generation.interface import Generator, Request, Sampling  # noqa: E402
from nemo_rl.generation.registry import build_generator  # noqa: E402
from nemo_rl.training.interface import Weights  # noqa: E402
from nemo_rl.training.trainer import build_trainer  # noqa: E402

TOPICS = ("rain", "bread", "the moon", "trains", "music", "bees", "winter", "chess")
SAMPLES, LOW_LIMIT, HIGH_LIMIT, LIMITS_AIM = 8, 128, 7000, 1.3
EPISODES, PROMPT_TOKENS, REPLY_TOKENS, TURNS, TURNS_AIM = 4, 900, 8, 6, 4


def forget_prefixes(generator: Generator, weights: Weights) -> None:
    """Do what a training step does between two rollouts, after which nothing cached can be reused."""
    generator.sleep()
    generator.load_weights(weights)


def chat(tokenizer: Tokenizer, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@cache
def early_stoppers(generator: Generator, tokenizer: Tokenizer) -> list[tuple[list[int], list[int]]]:
    """Each topic's prompt, with the seeds whose samples stop within half of the low limit. Nearly all do."""
    prompts = [chat(tokenizer, f"Tell me about {topic}.") for topic in TOPICS]
    tried = [Request(own, range(at * SAMPLES, (at + 1) * SAMPLES), LOW_LIMIT // 2) for at, own in enumerate(prompts)]
    return [
        (prompt, [seed for seed, sample in zip(request.seeds, group, strict=True) if sample.finish_reason == "stop"])
        for prompt, request, group in zip(prompts, tried, generator.generate(tried, Sampling()), strict=True)
    ]


def first_sentences(generator: Generator, tokenizer: Tokenizer, limit: int) -> int:
    """Sample the first sentence on each topic several times, and return the number of new tokens."""
    requests = [Request(prompt, seeds, limit) for prompt, seeds in early_stoppers(generator, tokenizer)]
    samples = [sample for group in generator.generate(requests, Sampling()) for sample in group]
    if any(len(sample.token_ids) >= LOW_LIMIT for sample in samples):
        raise SystemExit(f"A sample did not stop within {LOW_LIMIT} tokens, so the two limits give different work.")
    return sum(len(sample.token_ids) for sample in samples)


def play_episodes(generator: Generator, tokenizer: Tokenizer, turns: int) -> int:
    """Play a group of episodes on one long prompt, and return the number of new tokens.

    Each turn appends the reply and an observation of the episode's own, so that episodes share only the prompt.
    """
    rooms = " ".join(f"Room {at} has a book on {TOPICS[at % len(TOPICS)]}." for at in range(PROMPT_TOKENS))
    histories = [chat(tokenizer, f"{rooms} Where do you go?")[-PROMPT_TOKENS:] for _ in range(EPISODES)]
    requests, tokens = [Request(list(histories[0]), range(EPISODES), REPLY_TOKENS)], 0
    for turn in range(1, turns + 1):
        replies = [sample.token_ids for group in generator.generate(requests, Sampling()) for sample in group]
        tokens += sum(map(len, replies))
        for at, (history, reply) in enumerate(zip(histories, replies, strict=True)):
            history += reply + tokenizer.encode(f"\nDoor {at} is shut.\n", add_special_tokens=False)
        requests = [Request(list(own), [turn * EPISODES + at], REPLY_TOKENS) for at, own in enumerate(histories)]
    return tokens


def compare(work: Callable[[int], int], sizes: tuple[int, int], reset: Callable[[], None], rounds: int) -> list[str]:
    """Time `work` at both sizes in turn, and return the table's cells for their seconds, tokens and ratio."""
    seconds, tokens = {size: [] for size in sizes}, {}
    reset()
    work(sizes[0])  # Kernels are compiled and tried on first use.
    for _ in range(rounds):
        for size in sizes:
            reset()
            start, tokens[size] = time.perf_counter(), work(size)
            seconds[size].append(time.perf_counter() - start)
    ratios = sorted(large / small for small, large in zip(*seconds.values(), strict=True))
    return [
        ", ".join(f"{median(seconds[size]):.1f}" for size in reversed(sizes)),
        ", ".join(str(tokens[size]) for size in reversed(sizes)),
        f"{median(ratios):.2f} ({ratios[0]:.2f}–{ratios[-1]:.2f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5, help="how often each is timed")
    args = parser.parse_args()

    def policy(**generation: object) -> PolicyConfig:
        settings = {"max_total_sequence_length": 8192, "generation": {"backend": "builtin", **generation}}
        return PolicyConfig.model_validate({"model_name": args.model, **settings})

    workers, tokenizer = LocalGroup("cuda" if torch.cuda.is_available() else "cpu"), load_tokenizer(policy())
    weights = build_trainer(policy(), workers).weights()
    full_stops = [at for token, at in tokenizer.get_vocab().items() if set(token) & set(".!?:")]
    limits, turns = f"`max_new_tokens` of {HIGH_LIMIT:,} against {LOW_LIMIT}", f"{TURNS} turns against one"
    print("| What | Seconds | New tokens | Ratio | Aim |\n" + "| --- " * 5 + "|")
    for name, work, sizes, generation, aim in (
        (limits, first_sentences, (LOW_LIMIT, HIGH_LIMIT), {"stop_token_ids": full_stops}, LIMITS_AIM),
        (turns, play_episodes, (1, TURNS), {"ignore_eos": True}, TURNS_AIM),
    ):
        with closing(build_generator(policy(**generation), workers, tokenizer, beside=weights)) as generator:
            generator.load_weights(weights)
            reset = partial(forget_prefixes, generator, weights)
            cells = compare(partial(work, generator, tokenizer), sizes, reset, args.rounds)
        print(f"| {name}", *cells, f"under {aim} |", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
