"""As-of tables: point-in-time side tables of a dataset, whose rows are visible from their availability time."""
