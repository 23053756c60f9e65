"""A training back end in TorchTitan's style: a plain model, with one function for each kind of parallelism.

    policy.trainer=examples/backends/titan.py:BACKEND

docs/adding-a-trainer.md walks through it.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import PreTrainedConfig

from nemo_rl.backend import (
    Backend,
    DeviceMicroBatch,
    Forward,
    InitialWeights,
    Mesh,
    ModelSpec,
    ParallelDims,
    PolicyConfig,
    Rank,
    Snapshot,
    TensorKind,
    TrainingWorker,
    build_optimizer,
    build_scheduler,
    fill,
    local,
    read_scalars,
    read_tensors,
    skeleton,
)

EMBEDDING, MOMENTS = "model.embed_tokens.weight", ("exp_avg", "exp_avg_sq")


def apply_pp(model: Any, mesh: Mesh, head: str, tied: bool) -> None:
    """Drop the other stages' modules. A ModuleDict keeps the layers' names. A tied embedding stays on every stage."""
    body, count = model.model, len(model.model.layers)
    first, last = (count * stage // mesh.stages for stage in (mesh.stage, mesh.stage + 1))
    body.layers = nn.ModuleDict({str(index): body.layers[index] for index in range(first, last)})
    if mesh.stage > 0 and not tied:
        body.embed_tokens = None
    if not mesh.last_stage:
        body.norm = None
        setattr(model, head, None)


def apply_tp(model: Any, devices: DeviceMesh) -> None:
    plan = {
        "self_attn.[qkv]_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }
    for layer in model.model.layers.values():
        parallelize_module(layer, devices, plan, src_data_rank=None)


class TitanForward(Forward):
    def __init__(self, model: Any, head: str, spec: ModelSpec, mesh: Mesh, device: torch.device) -> None:
        super().__init__(spec, mesh, device)
        self.body, self.head, self.dtype = model.model, getattr(model, head), torch.float32

    def decode(self, work: DeviceMicroBatch, received: Tensor | None) -> Tensor:
        packed = work.attender.packed
        hidden = self.body.embed_tokens(packed.token_ids[None]) if received is None else received
        rotation = self.body.rotary_emb(hidden, packed.positions[None])
        for layer in self.body.layers.values():
            hidden = layer(hidden, position_embeddings=rotation, attender=work.attender)
        return self.body.norm(hidden) if self.mesh.last_stage else hidden

    def head_weights(self) -> tuple[Tensor, Tensor | None, bool]:
        return self.head.weight, None, False


class TitanWorker(TrainingWorker):
    def __init__(self, rank: Rank, spec: ModelSpec) -> None:
        layout = ParallelDims.of(spec.policy, rank.world_size)
        shape = (layout.pp, layout.dp, layout.tp)
        self.devices = init_device_mesh(rank.device.type, shape, mesh_dim_names=("pp", "dp", "tp"))
        mesh = Mesh(tp=self.devices.get_group("tp"), pp=self.devices.get_group("pp"))

        model = skeleton(spec.config, scalar_head=spec.scalar_head)  # on the meta device
        head = "score" if spec.scalar_head else "lm_head"
        self.tied = spec.config.tie_word_embeddings and not spec.scalar_head
        apply_pp(model, mesh, head, self.tied)
        if mesh.tp:
            apply_tp(model, self.devices["tp"])
        self.tensors: dict[str, Any] = dict(model.requires_grad_(not spec.frozen).named_parameters())
        for tensor in self.tensors.values():
            real = nn.Parameter(torch.empty_like(tensor, device=rank.device), tensor.requires_grad)
            torch.utils.swap_tensors(tensor, real)  # in place, so that tied weights stay tied
        model.model.rotary_emb.to(rank.device)
        for name, whole in InitialWeights(spec).read(self.tensors):
            fill(self.tensors[name], whole)

        own = {name: tensor for name, tensor in self.tensors.items() if name != EMBEDDING or mesh.stage == 0}
        super().__init__(spec, TitanForward(model, head, spec, mesh, rank.device), model, own)
        if not spec.frozen:
            self.optimizer = build_optimizer(spec.policy.optimizer, self.tensors.values())
            self.scheduler = build_scheduler(spec.policy, self.optimizer)

    def blocks(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.module.named_modules() if name.endswith(("self_attn", "mlp"))}

    def full_tensor(self, kind: TensorKind, name: str) -> Tensor:
        return gathered(self.tensors[name].grad if kind == "gradients" else self.tensors[name])

    def finish_gradients(self) -> None:
        for name, tensor in self.tensors.items():
            if tensor.grad is None:  # no pass reached it
                tensor.grad = torch.zeros_like(tensor)
            axes = ["dp"]
            if name == EMBEDDING and self.tied:
                axes.append("pp")
            if ".q_norm." in name or ".k_norm." in name:  # each rank has seen only its own heads
                axes.append("tp")
            for axis in axes:
                dist.all_reduce(local(tensor.grad.detach()), group=self.devices.get_group(axis))

    def clip_gradients(self) -> float:
        squares = torch.stack([gathered(self.tensors[name].grad).double().square().sum() for name in self.own]).sum()
        dist.all_reduce(squares, group=self.devices.get_group("pp"))
        norm, limit = squares.sqrt().item(), self.spec.policy.max_grad_norm
        if limit and norm > limit:
            for tensor in self.tensors.values():
                tensor.grad.mul_(limit / norm)
        return norm

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        for name, tensor in self.own.items():
            state = self.optimizer.state.get(tensor, {})
            weight, moments = gathered(tensor), {f"{name}.{key}": gathered(state[key]) for key in MOMENTS if state}
            if self.mesh.leads_stage:
                snapshot.weights[name] = weight.to("cpu", copy=True)
                snapshot.optimizer |= {key: value.to("cpu", copy=True) for key, value in moments.items()}
                snapshot.scalars |= {f"{name}.step": float(state["step"])} if state else {}
        return snapshot

    def restore(self, folder: Path) -> None:
        shapes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in self.tensors.items()}
        for name, whole in read_tensors(folder / "weights", shapes):
            fill(self.tensors[name], whole)
        if steps := read_scalars(folder):
            for name, tensor in self.tensors.items():
                step = torch.tensor(steps[f"{name}.step"], device=self.device)
                self.optimizer.state[tensor] = {"step": step} | {key: torch.zeros_like(tensor) for key in MOMENTS}
            like = {f"{name}.{key}": shape for name, shape in shapes.items() for key in MOMENTS}
            for stored, whole in read_tensors(folder / "optimizer", like):
                name, _, key = stored.rpartition(".")
                fill(self.optimizer.state[self.tensors[name]][key], whole)


def gathered(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def problems(policy: PolicyConfig, config: PreTrainedConfig | None, device_type: str | None) -> Iterator[str]:
    """Yield a message for each setting that this back end cannot honour, so that none is ignored in silence."""
    cfg = policy.dtensor_cfg
    defaults = type(cfg)()
    for name in type(cfg).model_fields.keys() - {"tensor_parallel_size", "pipeline_parallel_size"}:
        if cfg.lora_cfg.enabled if name == "lora_cfg" else getattr(cfg, name) != getattr(defaults, name):
            yield f"policy.dtensor_cfg.{name} is set, but this back end has only DP, TP and PP; remove it"
    if policy.precision == "bfloat16":
        yield "policy.precision=bfloat16, but this back end computes in float32; use that"
    name, kwargs = policy.optimizer.name, policy.optimizer.kwargs
    if (name != "torch.optim.AdamW" or "amsgrad" in kwargs) and (name != "torch.optim.SGD" or "momentum" in kwargs):
        yield f"policy.optimizer={name} {kwargs} has state that this back end cannot save; use torch.optim.AdamW"
    if config and config.model_type not in ("llama", "qwen2", "qwen3"):
        yield f"policy.model_name is a `{config.model_type}`, and this back end takes Llama, Qwen2 and Qwen3"
    elif config and config.num_key_value_heads % cfg.tensor_parallel_size:
        yield f"policy.dtensor_cfg.tensor_parallel_size must divide the model's {config.num_key_value_heads} KV heads"


BACKEND = Backend("the Titan example", TitanWorker, problems)
