"""A worker's own copy of the model, for when the trainer's is elsewhere or in pieces."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.initialization import no_init_weights

from nemo_rl.config.schema.policy import LoRAConfig
from nemo_rl.models import lora
from nemo_rl.models.files import stored_tensors
from nemo_rl.models.frozen import BaseStorage
from nemo_rl.models.loading import instantiate
from nemo_rl.models.quirks import attention_implementation


class Replica:
    """Built from the config alone. Its weights are undefined until a refit has written every one.

    If it is `adapted`, it has a LoRA adapter on a base that is stored like the trainer's, and so computes what the
    trainer does. Given the trainer's own frozen tensors as `shared`, it uses their memory.

    Attributes:
        tensors: all that a refit can write, by name.
        adapter: those of them that LoRA trains.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        device: torch.device,
        adapted: tuple[LoRAConfig, BaseStorage] | None = None,
        shared: Mapping[str, Tensor] | None = None,
    ) -> None:
        # In fp32, so that buffers such as RoPE frequencies are the trainer's. The parameters' pages are never touched.
        with no_init_weights():
            model = instantiate(config, attention_implementation(config))
        model.tie_weights()
        self.adapter: dict[str, Tensor] = {}
        if adapted:
            lora.add_adapters(model, adapted[0])
            narrow = not shared and dtype == torch.bfloat16  # a copy need not be wider than what it computes in
            replace(adapted[1], compute=dtype, plain=dtype if narrow else adapted[1].plain).apply(model)
            self.adapter = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for name, tensor in stored_tensors(model).items():
            is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            kind = dtype if is_weight and (name in self.adapter or not adapted) else tensor.dtype
            if shared and name in shared:
                tensor.data = shared[name].detach().to(device, kind)
            else:
                tensor.data = torch.empty_like(tensor, dtype=kind, device=device)
        self.model = model.requires_grad_(False).to(device).eval()
        self.tensors = stored_tensors(model)

    def load(self, bucket: Mapping[str, Tensor]) -> None:
        for name, tensor in bucket.items():
            self.tensors[name].copy_(tensor.detach())
