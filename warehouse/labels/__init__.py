"""Labels: the outcomes that models forecast, each with its metadata and the time at which it is known."""
