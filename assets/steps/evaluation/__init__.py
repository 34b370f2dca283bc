"""Evaluation steps: metrics, slices, significance tests, backtests, controls and the holdout."""
