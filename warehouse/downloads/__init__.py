"""Downloaders that mirror public market data archives into the workspace."""
