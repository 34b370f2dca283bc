"""Run execution: the runner, the Dagster launcher, executors, leases and alerts."""
