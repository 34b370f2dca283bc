"""Export of fitted models to formats that a runtime without Python can read."""
