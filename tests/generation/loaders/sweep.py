"""Refits an engine's own model class, and compares it with what the engine's own loader makes of the same weights."""

from pathlib import Path
from unittest import mock

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from nemo_rl.cluster.venvs.build import ensure
from nemo_rl.generation.hosted import worker
from nemo_rl.generation.hosted.process import EngineProcess
from nemo_rl.models import files
from tests.generation import harness

ROOT, LIMIT = Path(__file__).parents[3], ("the test's limit", 300)


class SingleTensors(harness.BucketWeights):
    """A trainer's tensors, times `factor`. Each is a bucket of its own, since a bucket may end anywhere."""

    def __init__(self, folder, factor):
        config = AutoConfig.from_pretrained(folder)
        auto_class = (
            AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText
        )
        tensors = files.stored_tensors(auto_class.from_pretrained(folder, dtype=torch.float32).requires_grad_(False))
        self.tensors = [(name, own * factor if own.is_floating_point() else own) for name, own in tensors.items()]

    def buckets(self, workers):
        return ({name: tensor} for name, tensor in self.tensors)


class Loaders:
    """One process of an engine's environment, which takes one family after another."""

    def __init__(self, backend):
        self.backend, self.process, self.models = backend, None, f"{backend}_models.Models"

    def _start(self, hosting, launch, variables):
        if not (self.process and self.process.close.alive):
            interpreter = ensure(hosting.venv)
            path = f"{interpreter.variables['PYTHONPATH']}:{ROOT}"
            self.process = EngineProcess(
                self.backend, interpreter, variables | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
            )
        self.process.call("start", f"tests.generation.loaders.{self.models}", launch, False, limit=LIMIT)
        return self.process

    def differences(self, folder, **vllm_cfg):
        """The tensors that differ from the files' after a refit of other weights, and then after one of their own."""
        with mock.patch.object(worker, "start_engine", self._start):
            short = {"vllm_cfg": {"max_model_len": 64, **vllm_cfg}, "sglang_cfg": {"context_length": 64}}
            generator = harness.generator(folder, backend=self.backend, loaded=False, **short)
        found = []
        for factor in (1.5, 1.0):
            generator.load_weights(SingleTensors(folder, factor))
            found.append(self.process.call("differences", limit=LIMIT))
        return found

    def close(self):
        if self.process:
            self.process.close()
