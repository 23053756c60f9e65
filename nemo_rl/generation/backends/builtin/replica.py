"""A worker's own copy of the model, for when the trainer's is elsewhere or in pieces."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.initialization import no_init_weights

from nemo_rl.errors import RunError
from nemo_rl.models.linear import use_fast_linear
from nemo_rl.models.quirks import attention_implementation


class Replica:
    """Built from the config alone. Its weights are undefined until a refit has written every one."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> None:
        # In fp32, so that buffers such as RoPE frequencies are the trainer's. The parameters' pages are never touched.
        with no_init_weights():
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=torch.float32, attn_implementation=attention_implementation(config)
            )
        model.tie_weights()
        use_fast_linear(model)
        for parameter in model.requires_grad_(False).parameters():
            kind = dtype if parameter.is_floating_point() else parameter.dtype
            parameter.data = torch.empty_like(parameter, dtype=kind, device=device)
        self.model = model.to(device).eval()

        first_names: dict[Tensor, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            first_names.setdefault(tensor, name)
        self._tensors = {name: tensor for tensor, name in first_names.items()}
        self._missing = set(self._tensors)

    def begin_refit(self) -> None:
        self._missing = set(self._tensors)

    def load(self, bucket: Mapping[str, Tensor]) -> None:
        for name, tensor in bucket.items():
            if name not in self._tensors:
                raise RunError(f"the refit sent `{name}`, which is not a tensor of the engine's model")
            if name not in self._missing:
                raise RunError(f"the refit sent `{name}` twice")
            target = self._tensors[name]
            if tensor.shape != target.shape:  # `copy_` would broadcast
                raise RunError(f"the refit sent `{name}` as {list(tensor.shape)}; the engine has {list(target.shape)}")
            target.copy_(tensor.detach())
            self._missing.remove(name)

    def end_refit(self) -> None:
        if self._missing:
            names = ", ".join(sorted(self._missing)[:3])
            raise RunError(f"the refit left out {len(self._missing)} of the model's tensors, such as {names}")
