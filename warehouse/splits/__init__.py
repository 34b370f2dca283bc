"""Time-series splits: the role of each origin in each fold."""
