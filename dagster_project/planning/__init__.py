"""Run planning: dry runs, change reasons, forced rebuilds and the rebuild limit."""
