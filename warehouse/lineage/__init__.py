"""Stored lineage metadata, and readers for the source rows that it refers to."""
