"""Device kernels. Each has a plain torch reference, with which the tests and the start of a run compare it."""
