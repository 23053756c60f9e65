"""What the stand-ins for vLLM and SGLang share. They run in the engines' environments, which have no pytest."""

import functools
import gc
import traceback

import torch

from nemo_rl.errors import UserError
from nemo_rl.generation.engine import Engine

NOT_SERVED = "the engine cannot load the files"


def survivable(method, cause=""):
    """Raises as `UserError`, after which the engine's process goes on, and can take the next family."""

    @functools.wraps(method)
    def guarded(*args):
        try:
            return method(*args)
        except Exception:
            raise UserError(f"{cause}\n{traceback.format_exc()}") from None

    return guarded


def tensors(model):
    """Every tensor that a module holds, whether it is registered or not."""
    return {
        f"{prefix}.{name}": value
        for prefix, module in model.named_modules()
        for name, value in (vars(module) | module._buffers | module._parameters).items()
        if isinstance(value, torch.Tensor) and not value.is_meta and "_tensor_constant" not in name  # left by torch.fx
    }


class TwoModels(Engine):
    """Builds the engine's model twice, and never runs it. One is loaded from the files, and the other is refitted."""

    def __init__(self, launch):
        super().__init__(launch)
        gc.freeze()  # the loaders collect garbage several times, and would walk all that has been imported
        self.expected = tensors(survivable(self.build, NOT_SERVED)("auto"))
        self.model = survivable(self.build)(launch.options["load_format"])
        for name in ("begin_refit", "load", "end_refit"):
            setattr(self, name, survivable(getattr(self, name)))

    def build(self, load_format):
        raise NotImplementedError

    def differences(self):
        """The names of the tensors in which the two models differ."""
        found, expected = tensors(self.model), self.expected
        same = {name for name in found.keys() & expected.keys() if torch.equal(found[name], expected[name])}
        return sorted((found.keys() | expected.keys()) - same)

    add = abort = step = None
