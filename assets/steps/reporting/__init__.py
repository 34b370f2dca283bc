"""The report step, its input data and the exported fit directories."""
