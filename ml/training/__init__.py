"""The training loop that all neural models share."""
