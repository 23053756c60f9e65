"""One rank of a trainer on Automodel. A single worker runs the same code, inside the driver's process."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from nemo_rl.cluster.interface import Rank
from nemo_rl.kernels.cpu import reuse_memory
from nemo_rl.models import quirks
from nemo_rl.models.fused_layers import narrow_frozen_mlps
from nemo_rl.models.loading import decoder_blocks
from nemo_rl.objectives.interface import Head
from nemo_rl.training import fast_paths
from nemo_rl.training.backends.automodel import gradients, state
from nemo_rl.training.backends.automodel.build import build
from nemo_rl.training.backends.automodel.forward import AutomodelForward
from nemo_rl.training.backends.automodel.mesh import AutomodelMesh
from nemo_rl.training.backends.automodel.probe import probe
from nemo_rl.training.backends.automodel.trials import choose_fast_paths
from nemo_rl.training.optimizer import build_optimizer, build_scheduler
from nemo_rl.training.packing import MicroBatch
from nemo_rl.training.spec import Inference, ModelSpec, TensorKind
from nemo_rl.training.state.saving import Snapshot
from nemo_rl.training.worker import TrainingWorker

logger = logging.getLogger(__name__)

_SDPA_KERNELS = [kernel for kernel in SDPBackend.__members__.values() if kernel != SDPBackend.ERROR]
# A narrower model's tensors are too small for the allocator to matter.
_WIDE = 256


class AutomodelWorker(TrainingWorker):
    """Holds this rank's part of a model and, unless the model is frozen, its optimizer."""

    forward: AutomodelForward

    def __init__(self, rank: Rank, spec: ModelSpec) -> None:
        if rank.device.type == "cpu" and quirks.setting(spec.config, "hidden_size") >= _WIDE:
            reuse_memory()
        self._mesh = mesh = AutomodelMesh(spec.policy.dtensor_cfg)
        self._part = part = build(spec, mesh, rank.device)
        super().__init__(spec, AutomodelForward(part, spec, mesh, rank.device), part.model, part.own)
        self.model, self.packed = part.model, part.packed
        self._plain_cpu = self.device.type == "cpu" and not isinstance(part.model, FSDPModule)
        if spec.frozen and self._plain_cpu:
            narrow_frozen_mlps(self.module)
        if not (spec.frozen or spec.scalar_head or mesh.tp or mesh.cp or mesh.pp):
            probe(part.model, self.forward)
            self._reshard()
        if fast_paths.apply_on(self.device):
            choose_fast_paths(self.forward, spec)
            self._reshard()
        if spec.policy.dtensor_cfg.automodel_kwargs.attn_implementation == "flex_attention" and not self.forward.flex:
            cause = "cannot run this model" if fast_paths.apply_on(self.device) else "needs CUDA"
            logger.warning("attn_implementation=flex_attention %s, so attention runs block by block.", cause)
        if not spec.frozen:
            trained: list[Any] = [tensor for tensor in part.tensors.values() if tensor.requires_grad]
            self.optimizer = build_optimizer(spec.policy.optimizer, trained)
            self.scheduler = build_scheduler(spec.policy, self.optimizer)
            for module in self.module.modules() if self._plain_cpu and not mesh.tp else ():
                if isinstance(module, nn.Embedding):  # a micro-batch then adds only its rows to the kept gradient
                    module.sparse = True

    def run(self, *args: Any, **kwargs: Any) -> None:
        patched = self.spec.policy.dtensor_cfg.automodel_kwargs.use_sdpa_patching
        with sdpa_kernel(_SDPA_KERNELS) if patched else nullcontext():  # backward too, as it may recompute layers
            super().run(*args, **kwargs)
        self._reshard()

    def infer(self, micro_batches: list[MicroBatch], head: Head, adapter: bool) -> list[Inference]:
        if not adapter:
            self._reshard()  # the built-in engine may have gathered the trained weights, which the reference replaces
        return super().infer(micro_batches, head, adapter)

    def trained_parameters(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._part.tensors.items() if tensor.requires_grad}

    def abandon_pass(self) -> bool:
        root: Any = self.module
        if isinstance(root, FSDPModule):
            if not hasattr(root, "reset_iter_state"):  # older versions of torch lack it
                return False
            # The reset would leave the gradients of gathered weights, and the next pass would add to them.
            root.zero_grad()  # pyright: ignore[reportAttributeAccessIssue]
            root.reset_iter_state()
        return True

    def trace(self, micro_batches: list[MicroBatch], head: Head) -> list[list[tuple[str, Tensor, Tensor]]]:
        flex, self.forward.flex = self.forward.flex, False  # compiled code would skip the hooks
        try:
            return super().trace(micro_batches, head)
        finally:
            self.forward.flex = flex

    def _reshard(self) -> None:
        """Free the gathered weights, which FSDP keeps after a forward pass and would go on using after an update."""
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def clear_gradients(self) -> None:
        """Drop the gradients. A single CPU worker zeroes them instead, as reallocating them would fragment its heap."""
        self.optimizer.zero_grad(set_to_none=not self._plain_cpu)
        for tensor in self._part.tensors.values() if self._plain_cpu else ():
            if tensor.requires_grad and tensor.grad is None:  # or a resumed step would add in another order
                tensor.grad = torch.zeros_like(tensor)

    def offload(self, keep_weights: bool) -> None:
        self._reshard()  # the built-in engine may have gathered them
        super().offload(keep_weights)

    def blocks(self) -> dict[str, nn.Module]:
        return decoder_blocks(self.module)

    def full_tensor(self, kind: TensorKind, name: str) -> Tensor:
        tensor: Any = self.own[name]
        if kind == "refit" and not self.lora.enabled:  # nothing is merged in, so it need not travel in fp32
            tensor = tensor.detach().to(self.device, self._dtype(kind, tensor))
        return gradients.full_tensor(tensor.grad if kind == "gradients" else tensor, self.device)

    def gathers_on(self) -> Literal["all"]:
        return "all"

    def finish_gradients(self) -> None:
        gradients.finish_gradients(self._part, self._mesh, self.device)

    def can_rescale(self) -> bool:
        return True

    def clip_gradients(self) -> float:
        return gradients.clip_gradients(self._part, self._mesh, self.device, self.spec.policy.max_grad_norm)

    def snapshot(self) -> Snapshot:
        optimizer = self.optimizer if self.spec.save_optimizer else None
        return state.snapshot(self._part, optimizer, self.mesh, self.lora.enabled)

    def restore(self, folder: Path) -> None:
        state.load(self._part, self.optimizer, folder, self.lora.enabled)
