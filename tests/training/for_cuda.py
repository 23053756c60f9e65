"""Takes a decoder layer through Inductor's CUDA back end with no GPU: `python -m tests.training.for_cuda 90 FOLDER`.

The layer is traced on a CPU, and its graphs are then relabelled as CUDA's. Inductor writes their Triton kernels for a
made-up device, and Triton compiles those. Nothing runs. It prints what it found as one line of JSON.
A third argument is a `base_precision`, for LoRA.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from nemo_rl.cluster.local import LocalGroup
from nemo_rl.training.trainer import build_trainer
from tests.training import fast, oracle

CUDA = torch.device("cuda", 0)


def pretend_device(architecture):
    capability = divmod(architecture, 10)
    properties = SimpleNamespace(name="made up", major=capability[0], minor=capability[1], gcnArchName="", warp_size=32)
    vars(properties).update(multi_processor_count=132, regs_per_multiprocessor=65536, total_memory=80 << 30)
    vars(properties).update(max_threads_per_multi_processor=2048, L2_cache_size=50 << 20)
    torch.cuda.get_device_capability = lambda *_: capability
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.current_device = lambda: 0
    CudaInterface.get_device_properties = staticmethod(lambda *_: properties)
    CudaInterface.get_compute_capability = staticmethod(lambda *_: architecture)
    CudaInterface.Worker.get_device_properties = staticmethod(lambda *_: properties)
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
    torch.utils._triton.has_triton = torch._inductor.scheduler.has_triton = lambda: True
    triton_helpers.set_driver_to_gpu = lambda: None


def on_cuda(tensor):
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(tensor.fake_mode, meta, CUDA)


def relabel(graph):
    for module in graph.modules():
        for node in module.graph.nodes:
            node.kwargs = tree_map_only(torch.device, lambda _: CUDA, dict(node.kwargs))
            if "val" in node.meta:
                node.meta["val"] = tree_map_only(FakeTensor, on_cuda, node.meta["val"])
        module.recompile()


def saved_bytes(graph, tokens):
    """For each token, what a forward graph makes and returns: its output, and what the backward pass needs."""
    outputs = [node.meta["val"] for node in graph.graph.output_node().args[0] if node.op != "placeholder"]
    tensors = [x for x in outputs if isinstance(x, FakeTensor) and isinstance(x.numel(), torch.SymInt)]
    storages = {x.untyped_storage()._cdata: x.untyped_storage().nbytes().node.hint for x in tensors}
    return sum(storages.values()) / tokens


def main(architecture, folder, base=None):
    found = {"shared": [], "guards": [], "saved": []}

    def build_kernel(self, name, source, device_str="cuda"):
        kernel = getattr(PyCodeCache.load(source), name)
        built = kernel._precompile_config(kernel.configs[0]).kernel
        found["shared"].append((name, getattr(built, "metadata", built).shared))

    def lower(graph, inputs, is_backward=False, is_inference=False, **_):
        if not (is_backward or is_inference):
            found["saved"].append(saved_bytes(graph, max(x.node.hint for x in inputs if isinstance(x, torch.SymInt))))
        relabel(graph)
        inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        mode = next(x.fake_mode for x in inputs if isinstance(x, FakeTensor))
        with V.set_fake_mode(mode), DebugContext():
            compile_fx.view_to_reshape(graph)
            compile_fx.record_original_output_strides(graph)
            compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
            lowering = GraphLowering(graph, inputs, mode.shape_env, is_backward=is_backward, is_inference=is_inference)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*inputs)
                PyCodeCache.load(lowering.codegen()[0].value)  # which calls `build_kernel` for each kernel
        found["guards"] += [str(guard.expr) for guard in mode.shape_env.guards]
        return lambda _: None

    def backend(graph, inputs, options):
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            compile_fx.compile_fx(graph, inputs, lower, options | {"force_disable_caches": True, "compile_threads": 1})
        return graph.forward

    pretend_device(architecture)
    AsyncCompile.triton = build_kernel
    with fast.OnCpu(backend=backend):
        cfg = {"lora_cfg": {"enabled": bool(base), "base_precision": base}}
        trainer = build_trainer(oracle.policy_config(folder, precision="bfloat16", dtensor_cfg=cfg), LocalGroup("cpu"))
    print(json.dumps(found | {"layers": len(trainer.remote.local.forward.compiled)}))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
