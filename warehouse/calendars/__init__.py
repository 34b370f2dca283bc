"""Trading calendars as numbered slots, the unit of windows, horizons and strides."""
