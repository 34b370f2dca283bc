"""Conversion of tables to model input arrays, and of forecasts to table rows."""
