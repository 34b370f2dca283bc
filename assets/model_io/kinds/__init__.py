"""Forecast kinds: how each form of model output is validated, stored and scored."""
