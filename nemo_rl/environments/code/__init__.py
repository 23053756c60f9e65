"""The `code` environment."""
