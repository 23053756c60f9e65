"""The training back ends, and which of them a recipe chooses."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from transformers import PreTrainedConfig

from nemo_rl import plugins
from nemo_rl.cluster.interface import Rank
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.training.backends.automodel import limits as automodel_limits
from nemo_rl.training.backends.megatron import limits as megatron_limits
from nemo_rl.training.spec import ModelSpec


@dataclass(frozen=True)
class Backend:
    """Describes a training back end. The recipe's `policy.trainer` can name one.

    Attributes:
        name: what messages call it.
        worker: makes one rank's `TrainingWorker`. Only this, which runs on the workers, should import the library.
        problems: yields a message for each setting that the back end cannot honour. It gets the model's config and the
            device type, each of which is None if it is not yet known.
        extra: the package extra whose environment its workers run in.
        shards_weights: whether data-parallel workers divide the weights and gradients, for the memory estimate.
    """

    name: str
    worker: Callable[[Rank, ModelSpec], object]
    problems: Callable[[PolicyConfig, PreTrainedConfig | None, str | None], Iterable[str]] = lambda *_: ()
    extra: str = "automodel"
    shards_weights: bool = False


def _automodel(rank: Rank, spec: ModelSpec) -> object:
    from nemo_rl.training.backends.automodel.worker import AutomodelWorker

    return AutomodelWorker(rank, spec)


def _megatron(rank: Rank, spec: ModelSpec) -> object:
    from nemo_rl.training.backends.megatron.library import import_megatron

    import_megatron(rank.device)
    from nemo_rl.training.backends.megatron.worker import MegatronWorker

    return MegatronWorker(rank, spec)


AUTOMODEL = Backend("Automodel", _automodel, automodel_limits.problems, shards_weights=True)
MEGATRON = Backend("Megatron", _megatron, megatron_limits.problems, "mcore")


def backend_of(policy: PolicyConfig) -> Backend:
    if not policy.trainer:
        return MEGATRON if policy.megatron_cfg.enabled else AUTOMODEL
    backend = plugins.load(policy.trainer, key := policy.key("trainer"))
    if not isinstance(backend, Backend):
        raise UserError(f"{key}={policy.trainer} must name a nemo_rl.backend.Backend")
    return backend
