"""The module from which environments written for NeMo-RL import their base class."""

from nemo_rl.environments.interface import EnvironmentInterface, EnvironmentReturn

__all__ = ["EnvironmentInterface", "EnvironmentReturn"]
