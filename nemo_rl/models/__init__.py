"""What is particular to a model: loading its config, its quirks, and attention over our token layout."""
