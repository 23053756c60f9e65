"""What a generation back end implements. An `Engine` deals in plain data, so it can live in any process."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl.generation.hosted.staging import Staged
from nemo_rl.generation.interface import Sampling

__all__ = ["Engine", "Job", "Launch", "Output", "Picture", "Staged"]


@dataclass(frozen=True)
class Launch:
    """How to start one of a replica's processes. It sees only the replica's GPUs on its node, in rank order.

    Attributes:
        folder: the model's Hugging Face folder. It has weights only if `options` ask the engine to read them.
        overrides: values that replace those of its config.
        dtype: `float32` or `bfloat16`.
        device: `cpu` or `cuda`.
        max_length: the most tokens in a sample, prompt included.
        sleeps: whether `sleep` will be called.
        options: the back end's own arguments.
        patience_s: `step` should raise if work that goes on in other processes has stood still for this long.
        rank: the first of the replica's workers that this process stands for.
        local_rank: that worker's place among the replica's workers on this node.
        nodes: how many nodes the replica spans.
        rendezvous: a free `host:port` on the replica's first node.
        trust_remote_code: whether the recipe lets the Python files in `folder` run.
    """

    folder: str
    overrides: dict[str, Any]
    dtype: str
    device: str
    max_length: int
    sleeps: bool
    options: dict[str, Any]
    patience_s: float = 480.0
    rank: int = 0
    local_rank: int = 0
    nodes: int = 1
    rendezvous: str = ""
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Picture:
    """An image in a prompt: a digest of its file, its tokens' positions, and the processor's output as NumPy arrays."""

    digest: str
    places: tuple[int, ...]
    pixels: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """One sample to draw. Its randomness depends on `seed` (below 2**63) and the token's position alone.

    An engine may go on past a stop token if it reports as it goes, since the job is then aborted. With `stream` it
    must report as it goes. Jobs of different `version` must not share cached keys and values. `banned` has the token
    sequences of bad words, and is empty for an engine whose `EnginePlan` does not take them. The last `drawn`
    tokens of `prompt` are the sample's own, from an earlier job.
    """

    id: int
    prompt: list[int]
    seed: int
    max_new_tokens: int
    sampling: Sampling
    stop_token_ids: list[int]
    ignore_eos: bool
    stream: bool
    version: int
    pictures: tuple[Picture, ...] = ()
    banned: Sequence[list[int]] = ()
    drawn: int = 0


@dataclass(frozen=True)
class Output:
    """A job's tokens since its last output, with their log-probs after temperature, top-k and top-p."""

    id: int
    token_ids: list[int]
    logprobs: list[float]
    done: bool


class Engine(ABC):
    """The base class of a generation back end.

    Calls come one at a time, and an engine that raises is replaced. A refit, which is `begin_refit`, `load` for each
    bucket and `end_refit`, comes before the first job.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    @abstractmethod
    def add(self, job: Job) -> None:
        """Queue a job. It may join those under way at the next `step`."""

    @abstractmethod
    def abort(self, ids: list[int]) -> None:
        """Drop these jobs. They may have ended already."""

    @abstractmethod
    def step(self) -> list[Output]:
        """Generate for a short time, and return the jobs' new tokens. It is called only while there are jobs."""

    def begin_refit(self) -> None:  # noqa: B027
        """Hold any jobs where they are, and after `sleep` take back the memory for the weights.

        If another replica is lost in a refit, this is called again with no `end_refit`, and all weights come anew.
        """

    @abstractmethod
    def load(self, bucket: Staged) -> None:
        """Copy in some of the new weights. Each of the engine's ranks must call `bucket.open(rank)` once."""

    def end_refit(self) -> None:  # noqa: B027
        """Forget cached prefixes, take back the rest of the memory, and go on with the jobs."""

    def sleep(self) -> None:  # noqa: B027
        """Give up device memory, the weights' included. There are no jobs."""
