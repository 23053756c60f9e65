"""`logger`."""

from pydantic import NonNegativeInt

from nemo_rl.config.schema.base import Section
from nemo_rl.config.schema.profile import ProfileConfig


class LoggerConfig(Section):
    log_dir: str = "logs"
    """Each run makes a new `exp_NNN` folder here."""
    tensorboard_enabled: bool = True
    """Write TensorBoard events beside `metrics.jsonl`."""
    num_val_samples_to_print: NonNegativeInt = 3
    """Validation samples shown in the terminal."""
    profile: ProfileConfig = ProfileConfig()
