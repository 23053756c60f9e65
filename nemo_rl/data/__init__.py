"""From files as people save them to batches of token ids."""
