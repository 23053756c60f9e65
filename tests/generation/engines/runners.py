"""The built-in engine's parts, for tests that choose its kernels themselves."""

import torch
from transformers import AutoConfig

from nemo_rl.generation.engine import Job
from nemo_rl.generation.engines.builtin.cache import KVCache, probe
from nemo_rl.generation.engines.builtin.pages import PagePool
from nemo_rl.generation.engines.builtin.replica import Replica
from nemo_rl.generation.engines.builtin.runner import Runner
from nemo_rl.generation.engines.builtin.sample import Sample
from nemo_rl.generation.engines.builtin.scheduler import Limits, Scheduler
from nemo_rl.generation.interface import Sampling
from tests import tiny
from tests.generation.harness import BucketWeights, plain_logprobs, prompt


def parts(folder, device):
    replica = Replica(AutoConfig.from_pretrained(folder), torch.float32, torch.device(device))
    replica.load(dict(BucketWeights(tiny.plain(folder)).tensors))
    cache = KVCache(probe(replica.model, torch.device(device)), torch.device(device))
    return replica.model, cache, Limits(cache.windows, max_batch_size=4, prefill_tokens=24, burst=3)


def job(seed, text, new_tokens, sampling=None, stops=(), banned=()):
    return Job(seed, text, seed, new_tokens, sampling or Sampling(), list(stops), False, False, 0, banned=banned)


class Uncaptured:
    """Stands in for `CudaGraphs`, so that batches are padded as they are on a GPU."""

    def clear(self):
        pass

    def run(self, rows, kind, step):
        step()


def generate(model, cache, limits, forward, kernels, plain):
    """The largest error of the log-probs of samples that share a prompt, cross a page and end within a burst."""
    samples = [Sample(job(seed, prompt(30), 5 - 2 * seed)) for seed in range(2)] + [Sample(job(2, prompt(3), 4))]
    scheduler = Scheduler(PagePool(20), limits)
    runner = Runner(model.config, forward, cache, kernels, limits, Uncaptured())
    cache.allocate(20)
    cache._memory.fill_(torch.nan)
    for sample in samples:
        scheduler.add(sample)
    while scheduler.waiting or scheduler.running:
        runner.run(step := scheduler.schedule())
        scheduler.finish(step)
    assert [sample.drawn for sample in samples] == [5, 3, 4]
    expected = [plain_logprobs(plain, own.job.prompt, own.tokens[len(own.job.prompt) :]) for own in samples]
    pairs = (zip(own.logprobs, right, strict=True) for own, right in zip(samples, expected, strict=True))
    return torch.tensor([a - b for own in pairs for a, b in own]).abs().max()
