"""Rewards from a judge: a language model behind an OpenAI-compatible address, which scores samples by a rubric."""
