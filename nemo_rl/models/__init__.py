"""Everything that depends on the model: loading its config and weights, its quirks, LoRA and image inputs."""
