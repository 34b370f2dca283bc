"""Distributions of return paths: per-step marginals, sampling, and quantities derived from the samples."""
