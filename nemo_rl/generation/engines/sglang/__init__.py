"""The SGLang back end. `plan` runs in the driver, and the other modules run in the `sglang` environment."""
