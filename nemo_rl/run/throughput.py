"""Measures a run's throughput, and profiles the steps that `logger.profile` names."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from nemo_rl.cluster import placement
from nemo_rl.cluster.interface import Cluster
from nemo_rl.config.schema.recipe import Recipe, RolloutRecipe
from nemo_rl.errors import UserError
from nemo_rl.generation import registry as engines
from nemo_rl.generation.hosted.plan import EngineContext
from nemo_rl.training.flops import WorkDone
from nemo_rl.training.profiler import WorkerProfiler

logger = logging.getLogger(__name__)


class ThroughputMonitor:
    """Computes tokens per second and MFU for each step, and starts and stops the workers' profilers."""

    def __init__(self, recipe: Recipe, cluster: Cluster, folder: Path) -> None:
        self._config, self._folder = (config := recipe.logger.profile), folder / "profile"
        if config.steps and cluster.training.device_type != "cuda" and config.trace != "torch":
            raise UserError(f"logger.profile.trace={config.trace or 'null'} records nothing without CUDA; use torch")
        self._profilers = {"training": cluster.training.create(WorkerProfiler, config)}
        if config.steps and cluster.generation is not cluster.training:
            self._profilers["generation"] = cluster.generation.create(WorkerProfiler, config)
        if config.steps and isinstance(recipe, RolloutRecipe) and config.trace != "nsight":
            pool = placement.plan(recipe.cluster, recipe.policy.generation.colocated).generation
            if engines.plan(EngineContext(recipe.policy, None, cluster.generation.device_type, pool)):
                logger.warning("The profile leaves out an engine that has processes of its own, as vLLM and SGLang do.")
        if config.peak_tflops:
            self._peak_flops = config.peak_tflops * 1e12 * cluster.training.size
        else:
            self._peak_flops = sum(self._profilers["training"].call("rate", recipe.policy.precision))

    @contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        """Profile the block on every worker if `step` is one of `logger.profile.steps`."""
        profilers = self._profilers if step in self._config.steps else {}
        for name, profiler in profilers.items():
            profiler.call("start", self._folder.absolute() / f"step{step}_{name}")
        try:
            yield
        finally:  # after a failure, other processes end with the run, but this one's profiler would stay on
            for profiler in profilers.values():
                if profiler.local:
                    profiler.call("stop")
        for profiler in profilers.values():
            profiler.call("stop")
        if profilers:
            logger.info("The profile of step %d is in %s", step, self._folder)

    def throughput(self, work: WorkDone, seconds: Mapping[str, float]) -> dict[str, float]:
        """Return tokens per second of the whole step, and the share of the peak FLOP/s that training reached."""
        whole = seconds["total_step_time"]
        return {
            "timing/throughput/tokens_per_second": work.tokens / whole,
            "timing/throughput/mfu": work.flops / seconds.get("policy_training", whole) / self._peak_flops,
        }
