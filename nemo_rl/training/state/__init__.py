"""A worker's weights and optimizer state: initial values, checkpoint shards and offloading."""
