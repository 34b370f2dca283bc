"""Serving: refits, promotion of the champion, issued forecasts and their monitoring."""
