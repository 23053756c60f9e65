"""TensorRT-LLM. `plan` runs in the driver, and `engine` in the `trtllm` environment."""
