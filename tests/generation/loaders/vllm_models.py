"""vLLM's model classes and loaders under our refit, with no scheduler or cache."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as experts
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from nemo_rl.generation.engines.vllm.engine import VllmWorkerExtension, engine_arguments
from tests.generation.loaders.comparison import TwoModels

registry._run_in_subprocess = lambda inspect: inspect()  # or each family would cost another import of vLLM
# No kernel runs, so none is chosen, and the experts' weights stay as they were loaded.
experts.select_unquantized_moe_backend = lambda **_: (None, None)
experts.UnquantizedFusedMoEMethod.process_weights_after_loading = lambda *_: None
torch.ops._C.gelu_new = torch.ops._C.gelu_fast = torch.ops._C.gelu_quick = None
torch.cpu._is_amx_tile_supported = lambda: False  # latent attention then derives its weights as it does on a GPU


class Models(TwoModels):
    def start_groups(self, config):
        init_worker_distributed_environment(config, 0, f"tcp://{self.launch.rendezvous}", 0, "gloo")

    def build(self, load_format, **options):
        options |= {"load_format": load_format, "enable_prefix_caching": False}
        launch = replace(self.launch, options=self.launch.options | options)
        config = engine_arguments(launch).create_engine_config()
        rotary_embedding._ROPE_DICT.clear()  # or the models would share these modules
        destroy_model_parallel()  # its groups depend on the model
        with set_current_vllm_config(config):
            self.start_groups(config)
            model = get_model(vllm_config=config)
        self.worker = VllmWorkerExtension()
        runner = SimpleNamespace(get_model=lambda: model)
        vars(self.worker).update(model_runner=runner, vllm_config=config, device=torch.device("cpu"), rank=0)
        return model

    def begin_refit(self):
        self.worker.begin_refit()

    def load(self, bucket):
        self.worker.load_bucket(bucket)

    def end_refit(self):
        self.worker.end_refit()
