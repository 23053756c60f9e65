"""What stands in for the models, the data and the cluster of a recipe under `--rehearse`."""
