"""Synthetic market data for the demo, the tests and the benchmarks."""
