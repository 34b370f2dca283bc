"""Data quality checks for bars: invalid rows, misaligned timestamps and missing bars."""
