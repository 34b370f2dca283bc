"""Ingestion: parsing the user's source files into bars, funding and reference tables."""
