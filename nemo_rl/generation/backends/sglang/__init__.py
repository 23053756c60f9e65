"""SGLang. `plan` runs in the driver, and the other modules in the `sglang` environment."""
