"""Baseline models for a path of returns."""
