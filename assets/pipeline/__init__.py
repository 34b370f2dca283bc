"""Construction of the step graphs of a dataset, a study and a served model."""
