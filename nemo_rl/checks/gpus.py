"""The GPUs that `nemo-rl check --gpu` knows, by name or by size."""

import re
from dataclasses import dataclass

from nemo_rl.errors import UserError

GIB = 2**30
# The GB that a card is sold with, and the GiB of those that CUDA can use. The first size of a name is its default.
_CARDS: dict[str, dict[float, float]] = {
    name: sizes
    for names, sizes in {
        "B300": {288: 268},
        "B200": {180: 178, 192: 178},
        "H200": {141: 139},
        "GH200, H20, RTX PRO 6000": {96: 95},
        "H100, H800": {80: 79, 94: 93},
        "A100, A800": {80: 79, 40: 39.4},
        "L40S, L40, L20, A40": {48: 44.4},
        "RTX 6000 Ada, RTX A6000": {48: 47.4},
        "RTX 5090": {32: 31.3},
        "V100": {16: 15.7, 32: 31.7},
        "L4, A10, A10G": {24: 22},
        "RTX 4090, RTX 3090, RTX 3090 Ti, RTX A5000, A30": {24: 23.5},
        "RTX 5080, RTX 5070 Ti, RTX 5060 Ti, RTX 4080, RTX 4060 Ti, RTX A4000": {16: 15.5},
        "T4": {16: 14.6},
        "RTX 5070, RTX 4070, RTX 4070 Ti, RTX 3080 Ti, RTX 3060": {12: 11.6},
        "RTX 2080 Ti": {11: 10.6},
        "RTX 3080": {10: 9.6},
        "RTX 5060, RTX 4060, RTX 3070, RTX 3060 Ti": {8: 7.6},
    }.items()
    for name in names.split(", ")
}
_WITHOUT_BF16 = ("V100", "T4", "RTX 2080 Ti")
_AMPERE = ("A", "RTX A", "RTX 3")  # how their names begin
_SIZE = re.compile(r"(?<![a-z\d.])(\d{1,4}(?:\.\d+)?) ?g(?:i?b)?\b")
_FILLER = re.compile(r"nvidia|geforce|tesla|rtx|generation|super|sxm\d?|pcie|hbm\de?|[^a-z\d]")


@dataclass(frozen=True)
class GPU:
    """A kind of GPU: what messages call it, the bytes that a process can use, and the formats that it multiplies in."""

    name: str
    memory: int
    has_bf16: bool = True
    has_fp8: bool = True


def find_gpu(text: str) -> GPU:
    """Read a name such as `H100` or `NVIDIA A100-SXM4-40GB`, or a size such as `24GB`, in any letter case."""
    typed = str(text).lower()
    size = float(found[1]) if (found := _SIZE.search(typed)) else None
    rest = _FILLER.sub("", _SIZE.sub("", typed))
    if size and not rest:
        return GPU(f"a GPU of {size:g} GB", int(size * GIB))
    name = next((name for name in _CARDS if _FILLER.sub("", name.lower()) == rest), None)
    if name is None or size == 0:
        raise UserError(f"--gpu {text} is not known; give a size, such as 24GB, or one of {', '.join(sorted(_CARDS))}")
    size = size or next(iter(_CARDS[name]))
    bf16, memory = name not in _WITHOUT_BF16, int(_CARDS[name].get(size, size) * GIB)
    return GPU(f"the {name} ({size:g} GB)", memory, bf16, has_fp8=bf16 and not name.startswith(_AMPERE))
