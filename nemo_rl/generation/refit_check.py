"""Checks the tensors of a refit against those that the model has."""

from collections.abc import Mapping

from torch import Tensor

from nemo_rl.errors import RunError


class RefitCheck:
    """Raises unless every tensor arrives exactly once and in the right shape. `expected` may be on the meta device."""

    def __init__(self, expected: Mapping[str, Tensor]) -> None:
        self._expected = expected
        self._missing = set(expected)

    def enter(self, bucket: Mapping[str, Tensor]) -> None:
        for name, tensor in bucket.items():
            if name not in self._expected:
                raise RunError(f"the refit sent `{name}`, which is not a tensor of the engine's model")
            if name not in self._missing:
                raise RunError(f"the refit sent `{name}` twice")
            if tensor.shape != (shape := self._expected[name].shape):  # `copy_` would broadcast
                raise RunError(f"the refit sent `{name}` as {list(tensor.shape)}; the engine has {list(shape)}")
            self._missing.remove(name)

    def close(self) -> None:
        if self._missing:
            names = ", ".join(sorted(self._missing)[:3])
            raise RunError(f"the refit left out {len(self._missing)} of the model's tensors, such as {names}")
