"""The `Engine` for SGLang. Its schedulers are processes of their own, and keep generating between our calls."""

# pyright: reportMissingImports=false

import asyncio
import base64
import json
import math
import os
import pickle
import re
import time
from typing import Any

import torch

from nemo_rl.generation.engine import Job, Launch, Output, Staged
from nemo_rl.generation.hosted.tasks import TaskEngine

if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":  # before SGLang, here and in each process that it starts
    from nemo_rl.generation.engines.sglang import cpu

from sglang.srt.entrypoints import engine as offline
from sglang.srt.layers import sampler
from sglang.srt.managers import io_struct
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

_LOADER = f"{__name__}.refit"
_UNWRITTEN = -24576.0
_unpaired: dict[str, torch.Tensor] = {}
_SPARE_TOKENS = 8
"""SGLang reserves the last few tokens of its context, so the context is made this much longer."""


def _run_scheduler(*args: Any, **kwargs: Any) -> Any:
    """Run a scheduler process, patched so that sampling follows each request's seed.

    SGLang 0.5 reads requests' seeds only in its deterministic mode, which also swaps in slower kernels.
    """
    build = SamplingBatchInfo.from_schedule_batch

    def seeded(batch: Any, *rest: Any) -> Any:
        info = build(batch, *rest)
        seeds = torch.tensor([request.sampling_params.sampling_seed or 0 for request in batch.reqs])
        info.sampling_seed = seeds.to(info.temperatures.device, non_blocking=True)
        return info

    def beside_greedy(probs: torch.Tensor, top_ks: torch.Tensor, *rest: Any, **_: Any) -> torch.Tensor:
        """With a greedy row in the batch, SGLang would sort every row, and so give each token another's noise."""
        drawn = sampler.sampling_from_probs_torch(probs, *rest[-2:])
        return torch.where(top_ks == 1, probs.argmax(-1).to(drawn.dtype), drawn)

    SamplingBatchInfo.from_schedule_batch = staticmethod(seeded)
    sampler.top_k_top_p_min_p_sampling_from_probs_torch = beside_greedy
    return offline.run_scheduler_process(*args, **kwargs)


def _run_detokenizer(*args: Any, **kwargs: Any) -> Any:
    """Run the detokenizer process unchanged. Starting it here makes that process import this module first."""
    return offline.run_detokenizer_process(*args, **kwargs)


@torch.no_grad()
def refit(model: Any, named: list[tuple[str, torch.Tensor]]) -> None:
    """The custom weight loader, which runs in each scheduler and receives `begin`, then the buckets, then `end`.

    The message is encoded in a tensor's name, since SGLang unpickles nothing else. SGLang silently skips a tensor that
    it cannot place, so `begin` writes a sentinel into each parameter and `end` checks that none is left.
    """
    message: Staged | str = pickle.loads(base64.b64decode(named[0][0]))
    if isinstance(message, Staged):
        _unpaired.update(message.open(torch.distributed.get_rank()))
        ready = [name for name in _unpaired if _partner(name) in _unpaired]
        model.load_weights([(name, _unpaired.pop(name)) for name in ready])
        return
    firsts = {name: p[(0,) * p.ndim] for name, p in _used_parameters(model) if p.ndim and p.numel()}
    if message == "begin":
        _unpaired.clear()
        for first in firsts.values():
            first.fill_(_UNWRITTEN)
    else:
        if _unpaired:  # some models have only one of the two
            model.load_weights(list(_unpaired.items()))
        _unpaired.clear()
        if missing := [name for name, first in firsts.items() if first == _UNWRITTEN]:
            raise RuntimeError(f"the refit left out SGLang's parameters {', '.join(missing[:5])}")


def _used_parameters(model: Any) -> list[tuple[str, torch.Tensor]]:
    """The parameters that text runs through. SGLang builds some others, which the trainer's model need not have."""
    unused = [name for name, _ in model.named_children() if re.search("vis(ion|ual)|multi_modal", name)]
    for name, module in model.named_modules():
        if getattr(module, "is_kv_shared_layer", False):
            unused += [f"{name}.k_norm"]
        elif type(module).__name__ == "FalconH1HybridAttentionDecoderLayer":
            unused += [f"{name}.q_norm", f"{name}.k_norm"]
    prefixes = tuple(f"{name}." for name in unused)
    return [(name, parameter) for name, parameter in model.named_parameters() if not name.startswith(prefixes)]


def _partner(name: str) -> str:
    """The name of the tensor that must be loaded in the same call as `name`, which for most tensors is `name` itself.

    SGLang fuses the two input projections of multi-head latent attention only if they arrive together.
    """
    one, other = ".q_a_proj.", ".kv_a_proj_with_mqa."
    return name.replace(one, other) if one in name else name.replace(other, one)


class _Offline(offline.Engine):
    run_scheduler_process_func = staticmethod(_run_scheduler)
    run_detokenizer_process_func = staticmethod(_run_detokenizer)


def server_arguments(launch: Launch) -> dict[str, Any]:
    size = launch.options["tp_size"] * launch.options["pp_size"]
    options: dict[str, Any] = {
        "model_path": launch.folder,
        "trust_remote_code": launch.trust_remote_code,
        # With `language_model_only`, Qwen's models build no vision tower, which a refit would not fill.
        "json_model_override_args": json.dumps(launch.overrides | {"language_model_only": True}),
        "dtype": launch.dtype,
        "context_length": launch.max_length + _SPARE_TOKENS,
        "enable_memory_saver": launch.sleeps and launch.device == "cuda",
        "custom_weight_loader": [_LOADER],
        "nnodes": launch.nodes,
        "node_rank": launch.rank * launch.nodes // size,
        "dist_init_addr": launch.rendezvous,
        "host": "127.0.0.1",
    }
    if launch.device == "cpu":
        options |= cpu.options(launch)  # pyright: ignore[reportPossiblyUnboundVariable]
    return options | launch.options


class SglangEngine(TaskEngine):
    """Drives SGLang's offline engine with token ids. Running samples are paused in place during a refit."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._engine = _Offline(**server_arguments(launch))
        self.loop = self._engine.loop
        self._asleep = self._refitting = False
        if launch.sleeps and launch.rank == 0:
            self.sleep()

    async def generate(self, job: Job) -> None:
        parameters = {
            "temperature": job.sampling.temperature,
            "sampling_seed": job.seed,
            "max_new_tokens": job.max_new_tokens,
            "stop_token_ids": job.stop_token_ids,
            "ignore_eos": job.ignore_eos,  # this ignores the stop tokens too, so such a job is streamed
        }
        request = io_struct.GenerateReqInput(
            input_ids=job.prompt,
            sampling_params=parameters,
            return_logprob=True,
            stream=job.stream,
            rid=_name(job.id),
            cache_salt=f"version {job.version}",
        )
        async for result in self._engine.tokenizer_manager.generate_request(request, None):
            drawn, ending = result["meta_info"].get("output_token_logprobs", []), result["meta_info"]["finish_reason"]
            if ending and ending["type"] == "abort" and job.id in self.tasks:
                raise RuntimeError(f"SGLang aborted a sample: {ending.get('message')}")
            logprobs = [math.nan if entry[0] is None else entry[0] for entry in drawn]
            self.outputs.append(Output(job.id, [entry[1] for entry in drawn], logprobs, ending is not None))

    def abort(self, ids: list[int]) -> None:
        for number in ids:
            if self.tasks.pop(number, None):
                self._engine.tokenizer_manager.abort_request(_name(number))

    def step(self) -> list[Output]:
        # The schedulers report every few tokens, streamed or not.
        self.last_activity = max(self.last_activity, self._engine.tokenizer_manager.last_receive_tstamp)
        return super().step()

    def begin_refit(self) -> None:
        if self._refitting:  # an earlier refit was abandoned half way
            return
        if self._asleep:
            self._engine.resume_memory_occupation(["weights"])
        self._paused = bool(self.tasks)
        if self._paused:
            self.run(
                self._engine.tokenizer_manager.pause_generation(io_struct.PauseGenerationReqInput(mode="in_place"))
            )
        _check(self._engine.begin_weight_update())
        self._refitting = True
        self._send("begin")

    def load(self, bucket: Staged) -> None:
        self._send(bucket)

    def _send(self, message: Staged | str) -> None:
        named = [(base64.b64encode(pickle.dumps(message)).decode(), torch.empty(0))]
        _check(self._engine.update_weights_from_tensor(named, load_format=_LOADER, flush_cache=False))

    def end_refit(self) -> None:
        self._send("end")
        _check(self._engine.end_weight_update())
        self.last_activity = time.time()
        if self._asleep:
            self._engine.resume_memory_occupation(["kv_cache"])
        self._asleep = self._refitting = False
        if self._paused:  # the cache cannot be flushed while samples run, so `cache_salt` keeps stale entries unused
            self.run(self._engine.tokenizer_manager.continue_generation(io_struct.ContinueGenerationReqInput()))
        else:
            self._engine.flush_cache()

    def sleep(self) -> None:
        if not self._asleep:
            self.run(self._drained())
            self._engine.release_memory_occupation(["weights", "kv_cache"])
        self._asleep = True

    async def _drained(self) -> None:
        """Wait for aborted samples to stop and flush the cache, since SGLang releases memory only when it is idle."""
        while self._engine.tokenizer_manager.rid_to_state:
            await asyncio.sleep(0.01)
        await self._engine.tokenizer_manager.flush_cache(timeout_s=60)


def _name(number: int) -> str:
    """A job's request id. It ends in a dot, because SGLang aborts every request whose id starts with the one given."""
    return f"{number}."


def _check(answer: tuple[bool, str]) -> None:
    """Raise if an update failed. SGLang only reports that in its result, and goes on with the old weights."""
    if not answer[0]:
        raise RuntimeError(answer[1])
