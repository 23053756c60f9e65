"""A worker's own copy of the model, for when the trainer's is elsewhere or in pieces."""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.initialization import no_init_weights

from nemo_rl.models.files import stored_tensors
from nemo_rl.models.loading import instantiate
from nemo_rl.models.quirks import attention_implementation


class Replica:
    """Built from the config alone. Its weights are undefined until a refit has written every one."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> None:
        # In fp32, so that buffers such as RoPE frequencies are the trainer's. The parameters' pages are never touched.
        with no_init_weights():
            model = instantiate(config, attention_implementation(config))
        model.tie_weights()
        for parameter in model.requires_grad_(False).parameters():
            kind = dtype if parameter.is_floating_point() else parameter.dtype
            parameter.data = torch.empty_like(parameter, dtype=kind, device=device)
        self.model = model.to(device).eval()
        self._tensors = stored_tensors(model)

    def load(self, bucket: Mapping[str, Tensor]) -> None:
        for name, tensor in bucket.items():
            self._tensors[name].copy_(tensor.detach())
