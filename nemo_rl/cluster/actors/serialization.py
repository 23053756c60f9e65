"""Serialises the arguments and results of calls to Ray workers. torch is not imported until a tensor arrives."""

import functools
import io
import itertools
import pickle
import sys
import types
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from nemo_rl import plugins
from nemo_rl.cluster.handle import Handle

_OUT_OF_BAND_BYTES = 16 << 10
_lasting_keys = itertools.count()


@dataclass(frozen=True)
class Payload:
    """A pickled value. Its large buffers are kept outside `data`, so that Ray moves them through shared memory."""

    data: bytes
    buffers: list[Any]
    refs: list[Any]
    """The object references behind each `Handle` in the value. Ray can count references only outside `data`."""
    lasting: dict[int, "Payload"] = field(default_factory=dict)
    """The values of new lasting handles, whose entries in `refs` are None. A worker moves them to a second result of
    its call, which belongs to the driver, whereas what it puts into the object store itself would die with it."""
    table: Any = None
    """A reference to a list of object references. If there is one, `refs` has indices into that list."""


def pack(value: Any) -> Payload:
    """Serialise a value. Large contiguous CPU tensors are referenced and not copied."""
    file = io.BytesIO()
    packer = _Packer(file)
    packer.dump(value)
    return Payload(file.getvalue(), packer.buffers, packer.refs, packer.lasting)


def with_one_table(payloads: list[Payload]) -> list[Payload]:
    """Move the payloads' object references into one stored list.

    For each reference in a call's arguments, Ray's caller would keep track of whether the callee still has it.
    """
    places = {reference: at for at, reference in enumerate({own for payload in payloads for own in payload.refs})}
    table = ray.put(list(places))
    return [replace(payload, refs=[places[own] for own in payload.refs], table=table) for payload in payloads]


def unpack(payload: Payload) -> Any:
    """Deserialise a value into memory of its own. Tensors arrive on the CPU."""
    # This is the only copy. The object store's memory is read-only, and would stay pinned while the value lives.
    unpacker = _Unpacker(io.BytesIO(payload.data), buffers=(buffer.copy() for buffer in payload.buffers))
    table: Any = None if payload.table is None else ray.get(payload.table)
    unpacker.refs = payload.refs if table is None else [table[at] for at in payload.refs]
    return unpacker.load()


@dataclass(frozen=True)
class _Stored:
    """Fetches a handle's value from Ray's object store. With a `key`, it is one of several in the object."""

    reference: Any
    key: int | None = None

    def __call__(self) -> Any:
        try:
            stored: Any = ray.get(self.reference)
        except RayError as error:
            from nemo_rl.cluster.interface import WorkerError  # it imports torch

            raise WorkerError(
                "samples or a model's outputs were lost from Ray's object store, because the worker that made them "
                f"has died or its node was lost ({type(error).__name__})"
            ) from error
        return unpack(stored if self.key is None else stored[self.key])


class _Unpacker(pickle.Unpickler):
    """Rebuilds each `Handle` from its index into the payload's object references."""

    refs: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "_Stored"):
            refs = self.refs  # not `self`: in a cycle, the values would stay stored until the next collection
            return lambda index, key: Handle(_Stored(refs[index], key))
        return super().find_class(module, name)


class _Packer(cloudpickle.CloudPickler):
    """Cloudpickle, with special cases for handles, tensors, Hugging Face configs and what a plug-in's file defines."""

    def __init__(self, file: io.BytesIO) -> None:
        self.buffers: list[Any] = []
        self.refs: list[Any] = []
        self.lasting: dict[int, Payload] = {}
        super().__init__(file, protocol=5, buffer_callback=functools.partial(_in_band, self.buffers))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Handle:
            stored = obj.fetch if isinstance(obj.fetch, _Stored) else self._store(obj)
            self.refs.append(stored.reference)
            return _Stored, (len(self.refs) - 1, stored.key)  # `_Unpacker` turns the index back into the reference
        torch: Any = sys.modules.get("torch")
        if torch and type(obj) is torch.Tensor and obj.layout == torch.strided and not obj.is_meta:
            # Torch's own pickling copies several times, and sends the whole storage behind a view.
            flat = obj.detach().resolve_conj().resolve_neg().cpu().contiguous().as_strided((obj.numel(),), (1,))
            data = pickle.PickleBuffer(flat.view(torch.uint8).numpy())
            return _tensor, (data, obj.dtype, tuple(obj.shape), obj.requires_grad)
        configs: Any = sys.modules.get("transformers.configuration_utils")
        if configs and isinstance(obj, getattr(configs, "PreTrainedConfig", ())):
            # It is sent as a dict, since a worker may have another transformers, whose configs have other attributes.
            return _config, (type(obj), obj.to_dict())
        if isinstance(obj, type) and "load_again" in vars(obj):  # the class of a config with `trust_remote_code`
            return vars(obj)["load_again"].__func__, ()
        if isinstance(obj, type | types.FunctionType) and str(obj.__module__).startswith("transformers_modules."):
            # A tokenizer's own code, which another node has no copy of.
            cloudpickle.register_pickle_by_value(sys.modules[obj.__module__])
        if isinstance(obj, type | types.FunctionType) and (path := _plugin_file(obj)):
            return _plugin, (path, obj.__qualname__)
        return super().reducer_override(obj)

    def _store(self, handle: Handle[Any]) -> _Stored:
        if not handle.lasting:
            return _Stored(ray.put(pack(handle())))
        self.lasting[key := next(_lasting_keys)] = pack(handle())
        return _Stored(None, key)


def _in_band(buffers: list[Any], buffer: pickle.PickleBuffer) -> bool:
    """Tell pickle to keep a small buffer inside the stream, and collect a large one in `buffers`."""
    if buffer.raw().nbytes < _OUT_OF_BAND_BYTES:
        return True
    import numpy

    buffers.append(numpy.frombuffer(buffer.raw(), numpy.uint8))
    return False


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    flat = torch.frombuffer(data, dtype=dtype) if len(data) else torch.empty(0, dtype=dtype)
    return flat.reshape(shape).detach().requires_grad_(requires_grad)


def _config(kind: Any, values: dict[str, Any]) -> Any:
    return kind.from_dict(values)


def _plugin_file(obj: Any) -> str | None:
    """The user's `file.py` that defines `obj`, if any. No other process can import that module's made-up name."""
    path = getattr(sys.modules.get(obj.__module__), "__file__", None)
    if not path or "<" in obj.__qualname__:
        return None
    stem = path.rpartition("/")[2].removesuffix(".py")
    return path if obj.__module__.rpartition("_")[0] == stem else None


def _plugin(path: str, qualname: str) -> Any:
    outer, *inner = qualname.split(".")
    return functools.reduce(getattr, inner, plugins.load(f"{path}:{outer}", "plug-in"))
