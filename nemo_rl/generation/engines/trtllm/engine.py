"""The `Engine` for TensorRT-LLM's PyTorch back end. It was written against the documentation, and has not been run."""

# pyright: reportMissingImports=false

import asyncio
import time
from contextlib import ExitStack

import torch
from tensorrt_llm import LLM, SamplingParams
from tensorrt_llm._torch.utils import get_device_uuid
from tensorrt_llm._torch.virtual_memory import ExecutorMemoryType
from tensorrt_llm.llmapi import KvCacheConfig
from tensorrt_llm.llmapi.rlhf_utils import WorkerExtension

from nemo_rl.cluster.actors.session import connected
from nemo_rl.generation.engine import Job, Launch, Output, Staged
from nemo_rl.generation.hosted.tasks import TaskEngine

_CACHE = [ExecutorMemoryType.KV_CACHE.value]
_REST = [kind.value for kind in ExecutorMemoryType if kind.value not in _CACHE and not kind.value.startswith("_")]


class TrtllmEngine(TaskEngine):
    """Drives TensorRT-LLM's `LLM` with token ids, streaming every job."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        # TensorRT-LLM can update weights and sleep only under Ray. This private node sees only the replica's GPUs.
        self._ray = ExitStack()
        self._ray.enter_context(connected(None))
        self._llm = LLM(
            model=launch.folder,
            dtype=launch.dtype,
            max_seq_len=launch.max_length,
            enable_sleep=launch.sleeps,
            orchestrator_type="ray",
            ray_worker_extension_cls=f"{__name__}.{TrtllmWorkerExtension.__name__}",
            **{"trust_remote_code": launch.trust_remote_code}
            | launch.options
            | {"kv_cache_config": KvCacheConfig(**launch.options["kv_cache_config"])},
        )
        self.loop = asyncio.new_event_loop()
        self._asleep = False
        if launch.sleeps:
            self.sleep()

    async def generate(self, job: Job) -> None:
        parameters = SamplingParams(
            temperature=job.sampling.temperature,
            seed=job.seed,
            max_tokens=job.max_new_tokens,
            end_id=-1,  # it would drop an end token, so those are among the stop tokens, which it can keep
            stop_token_ids=job.stop_token_ids or None,
            include_stop_str_in_output=True,
            logprobs=1,
            detokenize=False,
        )
        result, seen = self._llm.generate_async(job.prompt, parameters, streaming=True), 0
        try:
            async for _ in result:
                (drawn,) = result.outputs
                tokens, entries = list(drawn.token_ids[seen:]), drawn.logprobs[seen:]
                logprobs = [entry[token].logprob for token, entry in zip(tokens, entries, strict=True)]
                self.outputs.append(Output(job.id, tokens, logprobs, result.finished))
                seen += len(tokens)
        except asyncio.CancelledError:
            result.abort()
            raise

    def abort(self, ids: list[int]) -> None:
        for task in filter(None, (self.tasks.pop(number, None) for number in ids)):
            task.cancel()
        self.run(asyncio.sleep(0))

    def begin_refit(self) -> None:
        if self._asleep:
            self._llm._collective_rpc("wakeup", args=(_REST,))

    def load(self, bucket: Staged) -> None:
        self._llm._collective_rpc("load_bucket", args=(bucket,))

    def end_refit(self) -> None:
        if self._asleep:
            self._llm._collective_rpc("wakeup", args=(_CACHE,))
        self._asleep, self.last_activity = False, time.time()
        self._llm._collective_rpc("update_weights", args=(None,))  # finishes the layers, and resets the prefix cache

    def sleep(self) -> None:
        if not self._asleep:
            self._llm._collective_rpc("sleep", args=(_REST + _CACHE,))
        self._asleep = True


class TrtllmWorkerExtension(WorkerExtension):
    """The refit method that TensorRT-LLM mixes into its workers. `update_weights` first lets running samples finish."""

    device_id: int

    def load_bucket(self, bucket: Staged) -> None:
        torch.cuda.set_device(self.device_id)
        tensors = bucket.open(torch.distributed.get_rank())
        # `update_weights` expects IPC handles: a function that rebuilds the tensor, with the device as argument seven.
        recipes = [(name, (lambda tensor, *_: tensor, [tensor, *[None] * 6])) for name, tensor in tensors.items()]
        self.update_weights({get_device_uuid(self.device_id): recipes})
