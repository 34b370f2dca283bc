"""Dagster resources for the systems outside the pipeline."""
