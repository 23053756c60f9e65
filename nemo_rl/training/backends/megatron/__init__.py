"""The Megatron back end, whose workers run in the `mcore` environment. The driver imports only `limits`."""
