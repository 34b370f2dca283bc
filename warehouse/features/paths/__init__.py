"""The origin-level features of the path models, which complement their bar sequences."""
