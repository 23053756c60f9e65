"""The `logger` section: the run's folder, TensorBoard, Weights & Biases and MLflow."""

from pydantic import NonNegativeInt

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.profile import ProfileConfig


class WandbConfig(Section):
    project: str | None = None
    """By default, `WANDB_PROJECT` or the library's choice."""
    name: str | None = None
    """The run's name."""
    entity: str | None = None
    """The user or team that owns the project."""


class MLflowConfig(Section):
    experiment_name: str = "nemo-rl"
    """It is made if it is not there."""
    run_name: str | None = None
    """By default, MLflow makes one up."""
    tracking_uri: str | None = None
    """A server, or a file as in `sqlite:///mlflow.db`. By default, `MLFLOW_TRACKING_URI` or else that file."""


class LoggerConfig(Section):
    log_dir: str = "logs"
    """Each run makes a new `exp_NNN` folder here."""
    tensorboard_enabled: bool = True
    """Write TensorBoard events beside `metrics.jsonl`."""
    wandb_enabled: bool = False
    """Also log to Weights & Biases. With no key, or with `WANDB_MODE=offline`, it writes into the run's folder."""
    wandb: WandbConfig = WandbConfig()
    mlflow_enabled: bool = False
    """Also log to MLflow."""
    mlflow: MLflowConfig = MLflowConfig()
    num_val_samples_to_print: NonNegativeInt = 3
    """Validation samples shown in the terminal."""
    profile: ProfileConfig = ProfileConfig()
