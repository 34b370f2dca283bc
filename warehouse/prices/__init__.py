"""Telling returns from other price changes: corporate actions, futures rolls and bad prices."""
