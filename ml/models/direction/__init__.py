"""Classifiers that predict the direction of the forward return."""
