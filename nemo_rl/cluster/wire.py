"""How arguments and results cross between processes. Imports no torch until a tensor arrives."""

import functools
import io
import pickle
import sys
import types
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle

from nemo_rl import plugins
from nemo_rl.cluster.held import Held

_OUT_OF_BAND_BYTES = 16 << 10


@dataclass(frozen=True)
class Parcel:
    """A pickled value. Ray moves the buffers through shared memory."""

    data: bytes
    buffers: list[Any]
    held: list[Any]
    """References to what is `Held`. Ray can count them only outside `data`."""


def pack(value: Any) -> Parcel:
    file = io.BytesIO()
    packer = _Packer(file)
    packer.dump(value)
    return Parcel(file.getvalue(), packer.buffers, packer.held)


def unpack(parcel: Parcel) -> Any:
    """The value, in memory of its own. Tensors arrive on the CPU."""
    # The one copy. The object store's memory is read-only, and would stay pinned for as long as the value lives.
    unpacker = _Unpacker(io.BytesIO(parcel.data), buffers=(buffer.copy() for buffer in parcel.buffers))
    unpacker.held = parcel.held
    return unpacker.load()


@dataclass(frozen=True)
class _Stored:
    reference: Any

    def __call__(self) -> Any:
        return unpack(ray.get(self.reference))


class _Unpacker(pickle.Unpickler):
    held: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "_Stored"):
            held = self.held  # not `self`: in a cycle, the values would stay stored until the next collection
            return lambda index: Held(_Stored(held[index]))
        return super().find_class(module, name)


class _Packer(cloudpickle.CloudPickler):
    def __init__(self, file: io.BytesIO) -> None:
        self.buffers: list[Any] = []
        self.held: list[Any] = []
        super().__init__(file, protocol=5, buffer_callback=functools.partial(_in_band, self.buffers))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Held:
            self.held.append(obj.fetch.reference if isinstance(obj.fetch, _Stored) else ray.put(pack(obj())))
            return _Stored, (len(self.held) - 1,)  # `_Unpacker` turns the index back into the reference
        torch: Any = sys.modules.get("torch")
        if torch and type(obj) is torch.Tensor and obj.layout == torch.strided and not obj.is_meta:
            # Torch's own pickling copies several times, and sends the whole storage behind a view.
            flat = obj.detach().resolve_conj().resolve_neg().cpu().contiguous().as_strided((obj.numel(),), (1,))
            data = pickle.PickleBuffer(flat.view(torch.uint8).numpy())
            return _tensor, (data, obj.dtype, tuple(obj.shape), obj.requires_grad)
        configs: Any = sys.modules.get("transformers.configuration_utils")
        if configs and isinstance(obj, getattr(configs, "PreTrainedConfig", ())):
            # As its file has it: a worker's transformers may be another version, whose configs have other attributes.
            return _config, (type(obj), obj.to_dict())
        if isinstance(obj, type | types.FunctionType) and (path := _plugin_file(obj)):
            return _plugin, (path, obj.__qualname__)
        return super().reducer_override(obj)


def _in_band(buffers: list[Any], buffer: pickle.PickleBuffer) -> bool:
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
    """The user's `file.py` that defines `obj`. Its module has a made-up name that no other process can import."""
    path = getattr(sys.modules.get(obj.__module__), "__file__", None)
    if not path or "<" in obj.__qualname__:
        return None
    stem = path.rpartition("/")[2].removesuffix(".py")
    return path if obj.__module__.rpartition("_")[0] == stem else None


def _plugin(path: str, qualname: str) -> Any:
    outer, *inner = qualname.split(".")
    return functools.reduce(getattr, inner, plugins.load(f"{path}:{outer}", "plug-in"))
