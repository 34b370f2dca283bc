"""The exception that `ml` raises for errors that the user can correct."""


class ModelError(ValueError):
    """A model or backbone cannot complete an operation. The message names the cause and the remedy."""
