"""The model interface and the built-in models. Importing them loads neither torch nor LightGBM."""
