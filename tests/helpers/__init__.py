"""Builders, sample data and service processes that the tests share."""
