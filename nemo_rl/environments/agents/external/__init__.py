"""Plays environments that were written for verifiers, OpenEnv or NeMo Gym, each as an agent.

`launch` is the driver's side. The other modules run in the package's own worker environment, which has none of our
dependencies, so the driver never imports them.
"""
