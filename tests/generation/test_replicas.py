"""Lost replicas, on built-in engines in this process. `tests/algorithms/test_lost_engines.py` kills real ones."""

import math
from collections import Counter

import pytest
import torch

from nemo_rl.cluster.interface import Lost, Rank, WorkerError
from nemo_rl.errors import RunError, UserError
from nemo_rl.generation.interface import Request, Sampling
from tests import tiny
from tests.generation.harness import BucketWeights, Copies, generator, logprob_error, prompt, with_logits

REQUESTS = [Request(prompt(5 + 3 * at, at), range(4 * at, 4 * at + 2), 2 + 4 * at) for at in range(9)]


class Mortal(Copies):
    """`deaths` has the rank that dies at each (method, number of its call). A call of `advance` is one step."""

    def __init__(self, deaths=None):
        self.deaths, self.calls, self.lost, self.asked = deaths or {}, Counter(), set(), Counter()

    def create(self, factory, *args):
        self.new = lambda index: factory(Rank(index, self.size, torch.device("cpu")), *args[:-1], 0.0)
        self.objects = [self.new(index) for index in range(self.size)]
        return self

    def scatter_to_survivors(self, method, args, together):
        self.calls[method] += 1
        self.lost |= {self.deaths.get((method, self.calls[method]))} - {None}
        self.asked.update({at: len(own[0]) for at, own in enumerate(args) if method == "advance"})
        return [
            Lost(f"rank {at} died") if at in self.lost else getattr(self.objects[at], method)(*own)
            for at, own in enumerate(args)
        ]

    def scatter(self, method, args):
        results = self.scatter_to_survivors(method, args, 1)
        if self.lost:
            raise WorkerError("a rank died")
        return results

    def replace_lost(self):
        while self.lost:
            self.objects[at] = self.new(at := self.lost.pop())


@pytest.fixture
def started(tiny_model):
    def start(workers, weights=None):
        weights = weights or BucketWeights(tiny.plain(tiny_model()))
        return generator(tiny_model(), weights, workers=workers, ignore_eos=True, asynchrony={"enabled": True})

    return start


def test_a_replacement_repeats_its_share_bit_for_bit_and_the_others_are_left_alone(started, caplog):
    calm, shaken = Mortal(), Mortal()
    expected = started(calm).generate(REQUESTS, Sampling())
    shaken.deaths = {("advance", calm.calls["advance"] - 1): 0}  # when its shorter requests have been answered
    assert started(shaken).generate(REQUESTS, Sampling()) == expected
    assert (calm.asked, shaken.asked) == ({0: 3, 1: 3, 2: 3}, {0: 6, 1: 3, 2: 3})
    assert [worker._version for worker in shaken.objects] == [1, 1, 1]
    assert ["rank 0 died\nReplacing generation replica 0 (1 of 3)" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize(
    "deaths",
    [
        {("sleep", 1): 1},
        {("load_bucket", 7): 2},
        {("begin_refit", 2): 0, ("start", 1): 1, ("load_bucket", 7): 0, ("end_refit", 3): 2},
    ],
    ids=["idle", "in a refit", "in a replacement"],
)
def test_every_replica_has_the_new_weights_after_a_loss(started, tiny_model, caplog, deaths):
    engine, newer = started(Mortal(deaths)), tiny.plain(tiny_model(seed=1))
    assert not engine.sleep()
    engine.load_weights(BucketWeights(newer))
    assert logprob_error(newer, REQUESTS[:3], engine.generate(REQUESTS[:3], Sampling())) < 1e-5
    assert len(caplog.messages) == len(deaths)


def test_a_replica_that_keeps_dying_gives_its_cause_to_every_call(started):
    workers = Mortal({("advance", number): 1 for number in range(1, 99)})
    engine = started(workers)
    for _ in range(2):
        with pytest.raises(WorkerError, match=r"(?s)^rank 1 died.*replaced 3 times.*cluster.max_engine_restarts"):
            engine.generate(REQUESTS, Sampling())
    assert workers.calls["start"] == 3


def test_bad_input_and_diverged_weights_are_no_loss(started, tiny_model):
    engine = started(workers := Mortal())
    with pytest.raises(UserError, match="token id"):
        engine.generate([Request([tiny.VOCABULARY], [0], 1)], Sampling())
    (short := BucketWeights(tiny.plain(tiny_model()))).tensors.pop()
    with pytest.raises(RunError, match="left out"):
        engine.load_weights(short)
    engine.load_weights(with_logits(tiny_model(), {5: math.nan}))
    with pytest.raises(RunError, match="non-finite"):
        engine.generate(REQUESTS, Sampling())
    assert not workers.calls["start"]
