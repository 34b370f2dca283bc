"""Exceptions for errors that the user can correct."""


class DataError(ValueError):
    """An error in the user's files or settings. The message names the cause and the remedy."""


class InsufficientHistoryError(DataError):
    """The dataset is too short for the study's split."""
