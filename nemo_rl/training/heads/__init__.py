"""Output heads, which turn hidden states into log-probs and other outputs without keeping the logits."""
