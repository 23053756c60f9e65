"""Which replica a request goes to."""

import random
import tracemalloc
from collections import Counter

import pytest

from nemo_rl.generation import routing
from nemo_rl.generation.engines.builtin.scheduler import Scheduler
from nemo_rl.generation.interface import Completion, Request, Sampling
from nemo_rl.generation.routing import Router
from tests.generation.harness import BucketWeights, Copies, LiveWeights, generator, prompt, tokens

SYSTEM = prompt(2000, seed=1000)


def asking(*prompts, new_tokens=100):
    return [Request(own, [0], new_tokens) for own in prompts]


def test_requests_without_a_common_prefix_are_spread_by_tokens():
    requests = [Request([1] * length, range(n), 10) for length, n in [(10, 1), (10, 1), (15, 4), (10, 1)]]
    assert Router(2).route(requests) == [1, 1, 0, 1]


def test_samples_that_have_stopped_are_no_load():
    drawn = [Completion([5], [0.0], reason) for reason in ("stop", "stop", "stop", "length")]
    requests = [Request([1], range(4), 10, drawn=drawn), Request([1], range(2), 10), Request([1], range(1), 10)]
    assert Router(2).route(requests) == [1, 0, 1]


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("own_tokens", [0, 5, 50])
def test_a_shared_system_prompt_does_not_unbalance_the_replicas(together, own_tokens):
    router, requests = Router(8), asking(*(SYSTEM + prompt(own_tokens, seed) for seed in range(64)))
    chosen = router.route(requests) if together else [router.route([request])[0] for request in requests]
    assert Counter(chosen) == dict.fromkeys(range(8), 8)


def test_episodes_that_go_at_their_own_pace_stay_on_their_replicas():
    draw, router = random.Random(0), Router(8)
    requests = asking(*(SYSTEM + prompt(40, seed) for seed in range(128)), new_tokens=30_000)
    places, moves = [router.route([request])[0] for request in requests], 0
    for turn in range(500):
        router.release(before := places[at := draw.randrange(128)], requests[at])
        [requests[at]] = asking(requests[at].prompt + prompt(100, 200 + turn), new_tokens=30_000)
        [places[at]] = router.route([requests[at]])
        moves += places[at] != before
    assert moves == 0 and set(Counter(places).values()) == {16}


def test_a_busy_replica_loses_the_requests_whose_prefix_it_holds():
    router, text = Router(4), prompt(64)
    assert router.route(asking(text, new_tokens=1000)) == [0]
    assert router.route(asking([*text, 5])) == [1]


def test_memory_is_bounded_and_the_oldest_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr(routing, "MAX_BYTES", 100_000)
    router, requests = Router(2), asking(*([seed] * 16 + SYSTEM for seed in range(1000)))
    tracemalloc.start()
    places = router.route(requests)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 100_000 and places[1] == places[-1] == 1
    for replica, request in zip(places, requests, strict=True):
        router.release(replica, request)
    assert router.route([requests[1]]) == [0]
    router.release(0, requests[1])
    assert router.route([requests[-1]]) == [1]


@pytest.mark.parametrize("empty", ["sleep", "refit"])
def test_a_refit_or_a_sleep_makes_the_routes_those_of_a_new_generator(tiny_model, monkeypatch, empty):
    weights = BucketWeights(LiveWeights(tiny_model()).model)
    engine, routes, route = generator(tiny_model(), weights, workers=Copies()), [], Router.route
    monkeypatch.setattr(Router, "route", lambda *args: routes.append(route(*args)) or routes[-1])
    requests = asking(prompt(40, 0), prompt(40, 1), new_tokens=1)
    engine.generate(requests, Sampling())
    engine.generate(requests[1:], Sampling())
    engine.sleep() if empty == "sleep" else engine.load_weights(weights)
    engine.generate(requests[1:], Sampling())
    assert routes == [[0, 1], [1], [0]]


def test_later_turns_prefill_only_what_is_new(tiny_model, monkeypatch):
    """Six episodes of four turns on three replicas, with observations of uneven length."""
    prefilled, prefill = [], Scheduler._prefill

    def counted(scheduler):
        step = prefill(scheduler)
        prefilled.extend(len(chunk.span) for chunk in step.chunks)
        return step

    def play():
        engine, draw = generator(tiny_model(), workers=Copies(), ignore_eos=True), random.Random(0)
        contexts = [prompt(32) + prompt(200, seed) for seed in range(1, 7)]
        for turn in range(4):
            replies = tokens(engine.generate(asking(*contexts, new_tokens=2), Sampling()))
            if turn == 0:
                prefilled.clear()
            contexts = [c + r + prompt(draw.randint(1, 40), turn) for c, [r] in zip(contexts, replies, strict=True)]
        return contexts, sum(prefilled)

    monkeypatch.setattr(Scheduler, "_prefill", counted)
    routed, by_prefix = play()
    monkeypatch.setattr(Router, "_remember", lambda *_: None)
    spread, by_load = play()
    print(f"Prefilled in later turns: {by_prefix} tokens by prefix, {by_load} by load alone")
    assert routed == spread
    assert by_prefix <= 6 * 3 * (40 + 2 + routing.BLOCK) and by_prefix < by_load / 2


@pytest.mark.parametrize("each", [1, 2, 4])
def test_a_shared_system_prompt_does_not_unbalance_prompts_of_uneven_length(each):
    for seed in range(20):
        draw = random.Random(seed)
        prompts = [SYSTEM[:64] + prompt(draw.randint(20, 200), draw.randrange(999)) for _ in range(8 * each)]
        assert Counter(Router(8).route(asking(*prompts, new_tokens=4000))) == dict.fromkeys(range(8), each)
