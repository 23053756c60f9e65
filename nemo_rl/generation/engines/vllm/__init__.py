"""The vLLM back end. `plan` runs in the driver, and the other modules run in the `vllm` environment."""
