"""Everything around an algorithm: wiring a run together, the step loop, validation, logs and stopping."""
