"""Dataset steps: source files, bars, as-of tables, reference tables and coverage."""
