"""Re-exports the user-facing classes under the module name that environments written for NeMo-RL import."""

from nemo_rl.environments.interface import EnvironmentInterface, EnvironmentReturn

__all__ = ["EnvironmentInterface", "EnvironmentReturn"]
