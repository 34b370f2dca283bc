"""Dagster assets, which one factory builds from the Dagster-independent steps in `steps`."""
