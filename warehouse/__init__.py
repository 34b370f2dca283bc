"""The data layer: ingestion, computation, validation, storage and reporting of tables."""
