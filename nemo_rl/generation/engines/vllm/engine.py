"""The `Engine` for vLLM. Its engine core runs in this process, and advances only when `step` is called."""

# pyright: reportMissingImports=false, reportAttributeAccessIssue=false

import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext

from nemo_rl.generation.engine import Engine, Job, Launch, Output, Staged


def engine_arguments(launch: Launch) -> EngineArgs:
    options: dict[str, Any] = {
        "model": launch.folder,
        "trust_remote_code": launch.trust_remote_code,
        "dtype": launch.dtype,
        "max_model_len": launch.max_length,
        "enable_sleep_mode": launch.sleeps and launch.device == "cuda",
        "worker_extension_cls": f"{__name__}.{VllmWorkerExtension.__name__}",
        "disable_log_stats": True,
    }
    options |= launch.options
    if launch.device == "cpu":
        from nemo_rl.generation.engines.vllm import cpu

        options = cpu.DEFAULTS | options | cpu.REQUIRED
    options["hf_overrides"] = launch.overrides | options.get("hf_overrides", {})
    if "fp8_layers" in (options["hf_overrides"].get("quantization_config") or ()):
        from nemo_rl.generation.engines.vllm import fp8

        if launch.device == "cuda":
            fp8.check_gpu()
    return EngineArgs(**options)


class VllmEngine(Engine):
    """Drives vLLM's `LLMEngine` with token ids. Refits go through a worker extension, and `sleep` is vLLM's level 2."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        arguments = engine_arguments(launch)
        if arguments.distributed_executor_backend == "external_launcher":
            host, _, port = launch.rendezvous.rpartition(":")
            size = arguments.tensor_parallel_size * arguments.pipeline_parallel_size
            os.environ.update(MASTER_ADDR=host, MASTER_PORT=port, WORLD_SIZE=str(size))
            os.environ.update(RANK=str(launch.rank), LOCAL_RANK=str(launch.local_rank))
        # vLLM sizes its batches for the device only in a context that it knows. In any other it runs 128 samples.
        self._engine = LLMEngine.from_engine_args(arguments, UsageContext.LLM_CLASS)
        self._asleep = False
        if launch.sleeps:
            self.sleep()

    def add(self, job: Job) -> None:
        parameters = SamplingParams(
            temperature=job.sampling.temperature,
            top_k=job.sampling.top_k or 0,
            top_p=job.sampling.top_p,
            seed=job.seed,
            max_tokens=job.max_new_tokens,
            stop_token_ids=job.stop_token_ids,
            ignore_eos=True,  # the end tokens are among the stop tokens
            _bad_words_token_ids=list(job.banned),  # `bad_words` would need vLLM to load the tokenizer
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA if job.stream else RequestOutputKind.FINAL_ONLY,
        )
        prompt = {"type": "token", "prompt_token_ids": job.prompt, "cache_salt": f"version {job.version}"}
        self._engine.add_request(str(job.id), prompt | (self._images(job) if job.pictures else {}), parameters)

    def _images(self, job: Job) -> dict[str, Any]:
        """Build the multimodal inputs without vLLM's processor, so that the ids and pixels are the trainer's own."""
        items, places = [], []
        for picture in job.pictures:
            pixels = {name: torch.from_numpy(values) for name, values in picture.pixels.items()}
            if "pixel_attention_mask" in pixels:  # SmolVLM's tiles lie along a second axis
                pixels = {name: values[0] for name, values in pixels.items()}
            pixels["num_patches"] = torch.tensor([len(pixels["pixel_values"])])
            if "image_position_ids" in pixels:
                pixels["pixel_position_ids"] = pixels.pop("image_position_ids")
            pixels["pixel_values"] = pixels["pixel_values"].to(self._engine.model_config.dtype)
            fields = self._engine.renderer.get_mm_processor()._get_mm_fields_config(pixels, {})
            items += MultiModalKwargsItems.from_hf_inputs(pixels, fields)["image"]
            span = torch.arange(picture.places[0], picture.places[-1] + 1)
            places.append(
                PlaceholderRange(picture.places[0], len(span), torch.isin(span, torch.tensor(picture.places)))
            )
        return {
            "type": "multimodal",
            "mm_kwargs": MultiModalKwargsItems({"image": items}),
            "mm_placeholders": {"image": places},
            # vLLM encodes an image once for each hash, and would keep the result through a refit.
            "mm_hashes": {"image": [f"{picture.digest} {job.version}" for picture in job.pictures]},
        }

    def abort(self, ids: list[int]) -> None:
        self._engine.abort_request(list(map(str, ids)))

    def step(self) -> list[Output]:
        outputs = []
        for result in self._engine.step():
            (new,) = result.outputs
            logprobs = [entry[token].logprob for token, entry in zip(new.token_ids, new.logprobs or [], strict=True)]
            outputs.append(Output(int(result.request_id), list(new.token_ids), logprobs, result.finished))
        return outputs

    def begin_refit(self) -> None:
        if self._asleep:
            self._engine.wake_up(["weights"])
        self._engine.collective_rpc("begin_refit")

    def load(self, bucket: Staged) -> None:
        self._engine.collective_rpc("load_bucket", args=(bucket,))

    def end_refit(self) -> None:
        self._engine.collective_rpc("end_refit")
        if self._asleep:
            self._engine.wake_up(["kv_cache"])
        self._asleep = False
        # vLLM keeps its prefix cache through an update, and declines to reset it while samples run. In that case
        # `cache_salt` keeps new jobs from reusing stale entries.
        self._engine.reset_prefix_cache()

    def sleep(self) -> None:
        if not self._asleep:
            self._engine.sleep(level=2)
        self._asleep = True


def _by_expert(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Take gpt-oss's stacks of experts apart. Its loader writes a whole stack past the hooks of vLLM's reload."""
    for name, tensor in tensors:
        if ".experts." in name:
            yield from ((name.replace(".experts.", f".experts.{at}."), own) for at, own in enumerate(tensor))
        else:
            yield name, tensor


class VllmWorkerExtension:
    """The refit methods that vLLM mixes into its workers, as its `worker_extension_cls`.

    Kernels may store weights in layouts of their own, or derive parameters from them, as latent attention does `W_UV`.
    vLLM's `start_reload` takes both away, and `finish_reload` makes them again from the new weights.
    """

    model_runner: Any
    vllm_config: Any
    device: Any
    rank: int

    def begin_refit(self) -> None:
        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config):
            # After an abandoned refit, some layers are back in their kernels' layouts, and others are half counted.
            if getattr(self, "_refit_open", False):
                finish_reload(model, self.vllm_config.model_config, self.device)
            distinct = dict(model.named_parameters()).keys()  # `start_reload` unties them
            start_reload(model)
        first = {parameter: name for name, parameter in model.named_parameters()}
        # A shared expert has two names, and the loader may report either.
        self._refit_names = {name: first[own] for name, own in model.named_parameters(remove_duplicate=False)}
        self._refit_open, self._refit_missing = True, distinct & first.values()

    def load_bucket(self, bucket: Staged) -> None:
        tensors = bucket.open(self.rank).items()
        if self.vllm_config.model_config.hf_config.model_type == "gpt_oss":
            tensors = _by_expert(tensors)
        with set_current_vllm_config(self.vllm_config):
            loaded = self.model_runner.get_model().load_weights(tensors)
        # A few models return None.
        self._refit_missing = set() if loaded is None else self._refit_missing - {*map(self._refit_names.get, loaded)}

    def end_refit(self) -> None:
        with set_current_vllm_config(self.vllm_config):
            finish_reload(self.model_runner.get_model(), self.vllm_config.model_config, self.device)
        self._refit_open = False
        if self._refit_missing:
            raise RuntimeError(f"the refit left out vLLM's parameters {', '.join(sorted(self._refit_missing)[:5])}")
