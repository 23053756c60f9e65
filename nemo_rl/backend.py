"""Everything that the author of a training or generation back end imports from this package.

For a trainer (see docs/adding-a-trainer.md):

- `Backend` describes the back end. The recipe's `policy.trainer` points at one.
- `TrainingWorker` is the base class of one rank's worker, which holds the weights, gradients and optimizer.
- `Forward` is the base class of that rank's forward pass, and `DeviceMicroBatch` is the micro-batch that it is given.
- `Rank` tells a worker its index, the world size and its device.
- `ModelSpec` says which model to build, and `PolicyConfig` is the recipe's `policy` section within it.
- `ParallelDims` gives the DP, TP, CP and PP sizes, and `Mesh` holds the rank's process groups.
- `skeleton` builds the Hugging Face model on the meta device, and `InitialWeights` reads its starting values.
- `local` returns this rank's shard of a tensor, and `fill` sets that shard from the full tensor.
- `build_optimizer` and `build_scheduler` construct the ones that the recipe names.
- `TensorKind` says whether a worker is asked for a weight or a gradient, and for what purpose.
- `Snapshot` is a rank's share of a checkpoint, and `read_tensors` and `read_scalars` read a checkpoint back.

For a generation engine (see docs/adding-an-engine.md):

- `Engine` is the base class, and `Launch` holds the arguments that it is started with.
- `Job` is one sample to generate, `Picture` an image in its prompt, and `Output` the tokens generated for it.
- `Staged` is a bucket of new weights during a refit.

The engine's names are also in `nemo_rl.generation.engine`, which does not import the trainer's libraries.
"""

from nemo_rl.cluster.interface import Rank
from nemo_rl.config.schema.policy import PolicyConfig
from nemo_rl.generation.engine import Engine, Job, Launch, Output, Picture, Staged
from nemo_rl.models.loading import skeleton
from nemo_rl.parallel.dims import ParallelDims
from nemo_rl.parallel.dtensor import fill, local
from nemo_rl.parallel.mesh import Mesh
from nemo_rl.training.forward import DeviceMicroBatch, Forward
from nemo_rl.training.optimizer import build_optimizer, build_scheduler
from nemo_rl.training.registry import Backend
from nemo_rl.training.spec import ModelSpec, TensorKind
from nemo_rl.training.state.initial import InitialWeights
from nemo_rl.training.state.saving import Snapshot, read_scalars, read_tensors
from nemo_rl.training.worker import TrainingWorker

__all__ = ["Backend", "DeviceMicroBatch", "Forward", "InitialWeights", "Mesh", "ModelSpec", "ParallelDims", "Rank"]
__all__ += ["PolicyConfig", "Snapshot", "TensorKind", "TrainingWorker", "build_optimizer", "build_scheduler", "fill"]
__all__ += ["local", "read_scalars", "read_tensors", "skeleton"]
__all__ += ["Engine", "Job", "Launch", "Output", "Picture", "Staged"]
