"""Networks that predict a distribution for each step of a path."""
