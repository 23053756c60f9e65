"""vLLM. `plan` runs in the driver, and the other modules in the `vllm` environment."""
