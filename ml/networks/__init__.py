"""The PyTorch modules of the neural models."""
