"""Chooses the engine's fast paths. Each is first compared with the plain path on a small input."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_rl.config.schema.engines import BuiltinConfig
from nemo_rl.generation.engine import Job
from nemo_rl.generation.engines.builtin.cache import KVCache
from nemo_rl.generation.engines.builtin.forward import ForwardPass, FusedForward, Kernels, ModuleForward
from nemo_rl.generation.engines.builtin.graphs import CudaGraphs
from nemo_rl.generation.engines.builtin.pages import PagePool
from nemo_rl.generation.engines.builtin.runner import Runner
from nemo_rl.generation.engines.builtin.sample import Sample
from nemo_rl.generation.engines.builtin.scheduler import Limits, Prefill, Scheduler
from nemo_rl.generation.interface import Sampling
from nemo_rl.kernels.cpu import paged_attention as paged_cpu
from nemo_rl.kernels.paged_attention import PAGE_SIZE
from nemo_rl.kernels.proof import TOLERANCE, proves_itself

type Pairs = Iterator[tuple[Tensor, Tensor]]

_TRIAL_PAGES = 12  # for each group of layers


def build_runner(model: Any, cache: KVCache, limits: Limits, config: BuiltinConfig, key: str) -> Runner:
    """Build a runner with every fast path that the device has, `config` allows and the trial confirms.

    `key` is the recipe's key for `config`, for messages.
    """
    trial, on_gpu = _Trial(model, cache, limits), _is_cuda(cache.device)
    forward, kernels, cuda_graphs = ModuleForward(model), Kernels(), None
    proved = partial(proves_itself, limit=TOLERANCE[cache.dtype])
    fast = triton_kernels if on_gpu else cpu_kernels
    offered = config.use_kernels and (on_gpu or _suits_cpu_kernel(cache))
    if offered and proved("the engine's kernels", f"{key}.use_kernels=false", lambda: trial.kernels(fast())):
        kernels = fast()
    if on_gpu and kernels != Kernels():
        if config.fuse_layers and FusedForward.takes(model):
            fused = FusedForward(model)
            if proved("the engine's fused layers", f"{key}.fuse_layers=false", lambda: trial.layers(fused, kernels)):
                forward = fused
        results = partial(trial.graphs, forward, kernels)
        if not config.enforce_eager and proved("the engine's CUDA graphs", f"{key}.enforce_eager=true", results):
            cuda_graphs = CudaGraphs(cache.device)
    cache.free()
    return Runner(model.config, forward, cache, kernels, limits, cuda_graphs)


def triton_kernels() -> Kernels:
    from nemo_rl.kernels.cuda import paged_attention, sampling

    return Kernels(paged_attention.store, paged_attention.attend, sampling.draw)


def cpu_kernels() -> Kernels:
    return Kernels(attend=paged_cpu.attend)


def _is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def _suits_cpu_kernel(cache: KVCache) -> bool:
    vector = partial(torch.empty, dtype=cache.dtype, device=cache.device)
    return all(paged_cpu.takes(vector(own.key_size), vector(own.value_size), own.spec.softcap) for own in cache.layers)


class _Trial:
    """Two samples that share a prompt of over a page, and a third with a short prompt and every filter."""

    def __init__(self, model: Any, cache: KVCache, limits: Limits) -> None:
        self._model, self._cache = model, cache
        self._limits = replace(limits, max_batch_size=3, prefill_tokens=4 * PAGE_SIZE, burst=2)
        self._vocabulary = model.config.get_text_config().vocab_size

    def kernels(self, fast: Kernels) -> Pairs:
        """One layer of each shape attends to random numbers, on the tables of real steps. The model does not run."""
        plain, cache, pairs = Kernels(), self._cache, []
        generator = torch.Generator().manual_seed(0)
        shapes = {(replace(own, spec=replace(own.spec, layer=0))): at for at, own in enumerate(cache.layers)}

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(cache.device, cache.dtype)

        def forward(inputs: Any, *_: object) -> Tensor:
            for layer, index in shapes.items():
                tokens, view, batch = len(inputs.ids), cache.views[index], inputs.batches[cache.group_of[index]]
                keys, values = (random(tokens, layer.kv_heads, size) for size in (layer.key_size, layer.value_size))
                query = random(tokens, layer.heads, layer.key_size) / (layer.spec.scale * layer.key_size**0.5)
                arguments = query, view, batch, layer.spec.scale, layer.spec.softcap
                fast.store(keys, values, view, batch)
                result = fast.attend(*arguments)
                plain.store(keys, values, view, batch)
                pairs.append((result, plain.attend(*arguments)))
            return 3 * random(len(inputs.ids if inputs.wanted is None else inputs.wanted), self._vocabulary)

        def draw(*arguments: Tensor) -> tuple[Tensor, Tensor]:
            result = plain.draw(*arguments)
            pairs.extend(zip(fast.draw(*arguments), result, strict=True))
            return result

        self._generate(self._runner(forward, Kernels(draw=draw)))
        return iter(pairs)

    def layers(self, fused: ForwardPass, kernels: Kernels) -> Pairs:
        """The last logits of the prompts. Their mean is taken off, since a shift that they share means nothing."""
        logits = []
        for forward in (fused, ModuleForward(self._model)):
            step = self._start()[0].schedule()
            assert isinstance(step, Prefill)
            own = self._runner(forward, kernels).prefill_logits(step.chunks).float()
            logits.append(own - own.mean(-1, keepdim=True))
        yield logits[0], logits[1]

    def graphs(self, forward: ForwardPass, kernels: Kernels) -> Pairs:
        """Replayed steps draw what the same steps draw when launched one by one, also after the cache has moved."""
        plain = self._generate(self._runner(forward, kernels, _Uncaptured(self._cache.device)))
        runner = self._runner(forward, kernels, CudaGraphs(self._cache.device))
        yield self._generate(runner), plain
        old = [view.values.fill_(torch.nan) for view in self._cache.views]  # held, so that the next lies elsewhere
        yield self._generate(runner), plain
        del old

    def _runner(self, forward: ForwardPass, kernels: Kernels, cuda_graphs: CudaGraphs | None = None) -> Runner:
        return Runner(self._model.config, forward, self._cache, kernels, self._limits, cuda_graphs)

    def _start(self) -> tuple[Scheduler, list[Sample]]:
        pages = _TRIAL_PAGES * len(self._limits.windows)
        self._cache.allocate(pages)
        prompt = [(7 * index + 3) % self._vocabulary for index in range(2 * PAGE_SIZE - 2)]
        jobs = [Job(seed, prompt, seed, 5, Sampling(), [], True, False, 0) for seed in range(2)]
        jobs.append(replace(jobs[0], id=2, prompt=prompt[::-4], sampling=Sampling(0.7, 50, 0.9), banned=[[1, 2]]))
        scheduler = Scheduler(PagePool(pages), self._limits)
        for sample in (samples := list(map(Sample, jobs))):
            scheduler.add(sample)
        return scheduler, samples

    def _generate(self, runner: Runner) -> Tensor:
        """The log-probs of all tokens drawn."""
        scheduler, samples = self._start()
        while scheduler.waiting or scheduler.running:
            runner.run(step := scheduler.schedule())
            scheduler.finish(step)
        return torch.tensor([logprob for sample in samples for logprob in sample.logprobs])


class _Uncaptured(CudaGraphs):
    """Raises if a step waits for the host. Capturing such a step would fail too, but might leave CUDA unusable."""

    def run(self, rows: int, kind: object, step: Callable[[], None]) -> None:
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
