"""Proper scores and their confidence intervals, for each kind of forecast."""
