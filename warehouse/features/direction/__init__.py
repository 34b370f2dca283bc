"""The features of the direction studies."""
