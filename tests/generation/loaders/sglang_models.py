"""SGLang's model classes and loaders under our refit, with no scheduler or cache."""

import base64
import pickle
from unittest import mock

import torch

from nemo_rl.generation.engines.sglang.engine import refit, server_arguments
from tests.generation.loaders.comparison import TwoModels

# isort: split
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp
from sglang.srt.distributed import bootstrap, destroy_model_parallel
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.model_loader import get_model
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
from sglang.srt.server_args import ServerArgs

CPU = torch.device("cpu")
torch.ops.sgl_kernel = mock.Mock()  # some models look their kernels up when they are imported
factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:-1])  # the CPU's own knows only DeepSeek's YaRN


class Models(TwoModels):
    def build(self, load_format):
        destroy_model_parallel()
        reset_context()
        arguments = ServerArgs(
            **server_arguments(self.launch)
            | {"load_format": load_format, "disable_radix_cache": True, "attention_backend": "triton"}
        )
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
        config = adjust_config_with_unaligned_cpu_tp(ModelConfig.from_server_args(arguments), LoadConfig(), 1)
        bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=0)
        bootstrap.init_layer_runtime(model_config=config)
        return get_model(model_config=config, load_config=LoadConfig(load_format), device_config=DeviceConfig("cpu"))

    def begin_refit(self):
        DefaultModelLoader.restore_weights_before_loading(self.model, CPU)
        self.load("begin")

    def load(self, message):
        refit(self.model, [(base64.b64encode(pickle.dumps(message)).decode(), torch.empty(0))])

    def end_refit(self):
        self.load("end")
        DefaultModelLoader.postprocess_weights(self.model, CPU)
