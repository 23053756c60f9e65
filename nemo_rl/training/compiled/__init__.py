"""The decoder layers under `torch.compile`, with flex attention."""
