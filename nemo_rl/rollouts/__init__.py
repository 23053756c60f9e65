"""Turns prompts into scored samples: the episode runner, the schedule of rollouts and refits, and reward shaping."""
