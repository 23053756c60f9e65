"""Finds the rank that has caused a hang, as opposed to the ranks that only wait for it in a collective."""

import re
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from nemo_rl.cluster.actors.driver_context import INSTALLATION

_FRAMES = 6
_WAITS = re.compile(r"\b(work|request|req|handle)\w*\.wait\(\)")


@dataclass(frozen=True)
class StackSnapshot:
    """Where a worker is in a running call: its formatted stack, and whether it is waiting in a collective."""

    stack: str
    in_collective: bool
    collectives: dict[tuple[str, tuple[int, ...]], int]
    """How many collectives it has entered in each of its process groups."""


def snapshot(frame: FrameType) -> StackSnapshot:
    """Take a snapshot of the thread whose innermost frame is `frame`."""
    stack = [entry for entry in traceback.extract_stack(frame) if not entry.filename.endswith("torch/_ops.py")]
    waits = "torch/distributed/" in stack[-1].filename or bool(_WAITS.search(stack[-1].line or ""))
    waits |= any(entry.filename.endswith("nemo_rl/cluster/link.py") for entry in stack)  # which polls its collectives
    # Libraries' frames are left out, except for the innermost one.
    shown = [entry for entry in stack[:-1] if _is_informative(entry.filename)] + stack[-1:]
    return StackSnapshot("".join(traceback.format_list(shown[-_FRAMES:])).rstrip(), waits, _collectives())


def culprits(snapshots: Mapping[int, StackSnapshot | None]) -> list[int]:
    """Of the ranks that are still in a call, return those that are not waiting for another rank."""
    busy = {rank: at for rank, at in snapshots.items() if not (at and at.in_collective)}
    # NCCL's collectives return at once, and a rank then blocks wherever it next reads a result. Such a rank can be told
    # from the one that hangs because it has entered more collectives.
    fewest: dict[Any, int] = {}
    for at in filter(None, snapshots.values()):
        for group, count in at.collectives.items():
            fewest[group] = min(count, fewest.get(group, count))
    ahead = {rank for rank, at in busy.items() if at and any(n > fewest[g] for g, n in at.collectives.items())}
    return sorted(busy.keys() - ahead or busy)


def _is_informative(filename: str) -> bool:
    if "/nemo_rl/" in filename:
        return "/nemo_rl/cluster/" not in filename
    return not filename.startswith(INSTALLATION)


def _collectives() -> dict[tuple[str, tuple[int, ...]], int]:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    counts = {}
    for group, ranks in list(world.pg_group_ranks.items()) if world else []:
        try:
            counts[group.group_name, tuple(ranks)] = group._get_sequence_number_for_group()
        except (RuntimeError, AttributeError):  # the group is half made, keeps no count, or lacks this rank
            continue
    return counts
