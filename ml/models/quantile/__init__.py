"""Models that forecast quantiles of the forward return."""
