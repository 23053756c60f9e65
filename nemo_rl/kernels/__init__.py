"""Device kernels. Each has a plain torch reference, which it is held to in the tests and at the start of a run."""
