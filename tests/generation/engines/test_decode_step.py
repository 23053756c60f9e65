"""What a GPU needs of the engine, as far as a machine without one can show it.

The engine runs on fake CUDA tensors, which have shapes and no values, so a read by the host raises. Triton's launches
are recorded, and then compiled for real GPUs with the arguments that they had.
"""

import warnings
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, MockTensor, mangle_type

from nemo_rl.generation.engines.builtin.cache import KVCache, probe
from nemo_rl.generation.engines.builtin.fast_paths import triton_kernels
from nemo_rl.generation.engines.builtin.forward import FusedForward, ModuleForward
from nemo_rl.generation.engines.builtin.pages import PagePool
from nemo_rl.generation.engines.builtin.runner import Runner
from nemo_rl.generation.engines.builtin.sample import Sample
from nemo_rl.generation.engines.builtin.scheduler import Limits, Scheduler
from nemo_rl.generation.interface import Sampling
from nemo_rl.kernels import cuda
from nemo_rl.models.loading import skeleton
from tests import tiny
from tests.generation.engines.runners import job

CUDA = torch.device("cuda", 0)
# What one block may use. Of the cards that run sm_80's code, sm_86 and sm_89 have the least.
SHARED_KIB = {80: 99, 90: 227, 100: 227}


class Recorded(Exception):
    pass


class Recorder(TorchDispatchMode):
    """Stands in for `CudaGraphs`. It notes the operators and launches of each step, and ends a burst after two."""

    def __init__(self):
        super().__init__()
        self.steps, self.keys, self.launches, self._alive, self._made = [], [], [], [], None

    def clear(self):
        pass

    def run(self, rows, kind, step):
        self._made = {}
        self.steps.append([])
        self.keys.append((rows, kind))
        with self:
            step()
        self._made = None
        if len(self.steps) % 2 == 0:
            raise Recorded

    def described(self, value):
        """A tensor that the step made is known by its turn, and any other by its memory."""
        if not isinstance(value, torch.Tensor):
            return value
        assert value.is_cuda, "a graph cannot copy from the host"
        self._alive.append(value)
        storage = value.untyped_storage()._cdata
        return str((self._made.get(storage, storage), value.storage_offset(), value.shape, value.stride(), value.dtype))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == "prim":
            return result
        assert operator is not torch.ops.aten.lift_fresh.default, "a graph cannot copy from the host"
        self.steps[-1].append((operator, tree_map(self.described, (args, kwargs))))
        given = {own.untyped_storage()._cdata for own in tree_leaves((args, kwargs)) if isinstance(own, torch.Tensor)}
        for own in tree_leaves(result):
            if isinstance(own, torch.Tensor) and own.untyped_storage()._cdata not in given:
                self._alive.append(own)
                self._made[own.untyped_storage()._cdata] = f"result {len(self._made)}"
        return result

    def launch(self, kernel, *args, grid, warmup, **options):
        arguments = dict(zip(kernel.arg_names, args, strict=False))
        arguments |= {name: options.pop(name) for name in kernel.arg_names if name in options}
        self.launches.append((kernel, *specialised(kernel, arguments), options))
        if self._made is not None:
            self.steps[-1].append((kernel, tree_map(self.described, (grid, arguments, options))))


def specialised(kernel, arguments):
    """The signature, constants and alignments for which Triton would compile this launch."""
    signature, constants, aligned = {}, {}, {}
    for at, parameter in enumerate(kernel.params):
        value, free = arguments[parameter.name], parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (type(value) is int and value == 1 and not free):
            signature[parameter.name], constants[parameter.name] = "constexpr", value
            continue
        is_tensor = isinstance(value, torch.Tensor)
        signature[parameter.name] = mangle_type(MockTensor(value.dtype) if is_tensor else value)
        number = value.storage_offset() * value.itemsize if is_tensor else value
        if type(number) is int and number % 16 == 0 and not free:
            aligned[at,] = [["tt.divisibility", 16]]
    return signature, constants, aligned


class FakeEngine:
    def __init__(self, config, dtype, fused):
        self.recorder, self._numbers = Recorder(), iter(range(1000))
        model = skeleton(config)
        with self.faking(FakeTensorMode(allow_non_fake_inputs=True)):
            for module in model.modules():
                for tensors, kind in ((module._parameters, dtype), (module._buffers, None)):
                    for name, own in tensors.items():
                        if own is not None:
                            tensors[name] = torch.empty(own.shape, dtype=kind or own.dtype, device=CUDA)
            self.cache = KVCache(probe(model, CUDA), CUDA)
            self.limits = Limits(self.cache.windows, max_batch_size=64, prefill_tokens=8192, burst=16)
            forward = (FusedForward if fused else ModuleForward)(model)
            self.runner = Runner(config, forward, self.cache, triton_kernels(), self.limits, self.recorder)

    @contextmanager
    def faking(self, mode=None):
        self._mode = mode or self._mode
        with self._mode, torch.no_grad(), pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
            patch.setattr(JITFunction, "run", lambda *args, **options: self.recorder.launch(*args, **options))
            yield

    def rollout(self, prompts, **settings):
        """A prefill and two decode steps, in a cache that is allocated anew, as it is after training."""
        scheduler = Scheduler(PagePool(500), self.limits)
        for text in prompts:
            scheduler.add(Sample(job(next(self._numbers), list(text), 100, **settings)))
        with self.faking(), suppress(Recorded):
            self.cache.allocate(500)
            prefill = scheduler.schedule()
            self.runner.prefill_logits(prefill.chunks)
            for sample in scheduler.running:
                sample.extend([5], [0.0])
            scheduler.finish(prefill)
            self.runner.run(scheduler.schedule())


def config_of(family, **changes):
    return AutoConfig.for_model(**tiny.COMMON | tiny.FAMILIES.get(family, {"model_type": family}) | changes)


FILTERED = {"sampling": Sampling(0.7, None, 0.9), "stops": [2, 7], "banned": [[3], [4, 5, 6]]}


@pytest.mark.parametrize(
    ("family", "fused", "settings"),
    [
        ("qwen3", True, {"stops": [2]}),
        ("qwen2", True, FILTERED),
        ("mistral", True, {"sampling": Sampling(top_k=5)}),
        *((family, False, {}) for family in ("llama", "gemma2", "gemma3", "gemma4", "gpt2")),
    ],
)
def test_decode_steps_read_nothing_on_the_host_and_issue_the_same_operators_on_the_same_buffers(
    family, fused, settings
):
    """The two rollouts have other prompts, groups and lengths, and as many samples as one graph serves."""
    engine = FakeEngine(config_of(family), torch.bfloat16, fused)
    engine.rollout([range(40)] * 3, **settings)
    engine.rollout([range(250), range(9), *[[7] * 300] * 5], **settings)
    first, *others = engine.recorder.steps
    assert len(set(engine.recorder.keys)) == 1
    assert len(others) == 3
    assert all(other == first for other in others)
    assert sum(isinstance(name, JITFunction) for name, _ in first) > 10


def test_a_step_that_reads_a_value_on_the_host_is_noticed():
    engine = FakeEngine(config_of("llama"), torch.bfloat16, fused=True)
    draw = engine.runner._kernels.draw
    engine.runner._kernels = replace(engine.runner._kernels, draw=lambda x, *rest: draw(x / x.max().item(), *rest))
    with pytest.raises(Exception, match="_local_scalar_dense"):
        engine.rollout([range(40)])


def test_a_fused_layer_takes_eleven_launches():
    def launches(layers):
        engine = FakeEngine(config_of("qwen3", num_hidden_layers=layers), torch.bfloat16, fused=True)
        engine.rollout([range(40)])
        names = [name for name, _ in engine.recorder.steps[0]]
        return sum(isinstance(name, JITFunction) or not (name.is_view or "empty" in str(name)) for name in names)

    assert launches(3) - launches(2) == 11


QWEN = dict(vocab_size=151936, num_hidden_layers=1, head_dim=128)
GEMMA = dict(num_hidden_layers=1, layer_types=["sliding_attention"], num_attention_heads=16, num_key_value_heads=8)
MODELS = {
    "qwen3-1.7b": ("qwen3", QWEN | dict(hidden_size=2048, num_attention_heads=16, num_key_value_heads=8)),
    "qwen2.5-1.5b": ("qwen2", QWEN | dict(hidden_size=1536, num_attention_heads=12, num_key_value_heads=2)),
    "smollm2": ("llama", dict(hidden_size=576, num_attention_heads=9, num_key_value_heads=3, head_dim=64)),
    "gemma2-9b": ("gemma2", GEMMA | dict(head_dim=256)),
    "heads-of-512": ("gemma3", GEMMA | dict(head_dim=512, num_key_value_heads=2)),
    "heads-of-80": ("gpt2", dict(hidden_size=320)),
}
QUICK = [("qwen3-1.7b", "bfloat16")]


def launches_of(name, dtype):
    family, shape = MODELS[name]
    engine = FakeEngine(config_of(family, **shape), getattr(torch, dtype), family in FusedForward.FAMILIES)
    engine.rollout([range(40)] * 3)
    return {repr(launch): launch for launch in engine.recorder.launches}.values()


@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[pytest.mark.nightly] * ((name, dtype) not in QUICK))
        for name in MODELS
        for dtype in ("bfloat16", "float32")
    ],
)
def test_every_launch_compiles_within_the_shared_memory(name, dtype, capability):
    """The quick case adds the one kernel that a fused model does not launch."""
    launches = list(launches_of(name, dtype))
    if (name, dtype) in QUICK:
        launches += [launch for launch in launches_of("gemma2-9b", dtype) if launch[0].__name__ == "_store"]
        modules = [cuda.layers, cuda.paged_attention, cuda.sampling]
        launched = {kernel.__name__ for kernel, *_ in launches}
        jitted = {own for module in modules for own in vars(module).values() if isinstance(own, JITFunction)}
        helpers = {own.__name__ for own in jitted if any(f" {own.__name__}(" in o.src for o in jitted - {own})}
        assert launched == {own.__name__ for own in jitted} - helpers
    for kernel, signature, constants, aligned, options in launches:
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= 1024 * SHARED_KIB[capability], (kernel.__name__, constants)
        assert (getattr(compiled.metadata, "tmem_size", None) or 0) <= 512
