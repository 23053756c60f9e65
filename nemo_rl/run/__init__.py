"""What every algorithm shares: set-up, the step loop, validation, logs and the saved model."""
