"""The built-in engine: any Hugging Face causal model, on a CPU or a GPU."""
