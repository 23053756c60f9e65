"""The TensorRT-LLM back end. `plan` runs in the driver, and `engine` runs in the `trtllm` environment."""
