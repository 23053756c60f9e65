"""Training on Megatron, whose workers run in the `mcore` environment. Only `limits` is imported by the driver."""
