"""The features of the quantile lab."""
