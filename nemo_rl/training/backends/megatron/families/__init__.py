"""What the model families need beyond the layers that Llama and Qwen are built from."""
