"""Training steps: fits, predictions, their checks, model identity and export."""
