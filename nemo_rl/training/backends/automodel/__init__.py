"""The training worker on nemo-automodel: FSDP2 and DTensor over a plain Hugging Face model."""
