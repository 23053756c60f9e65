"""The Trainer: packing, heads and back ends."""
