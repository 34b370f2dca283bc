"""Served model versions and issued forecasts. They cannot be rebuilt, so they are stored in `records/`."""
