"""The multi-resolution patch transformer (MRPT), its copula, and the baseline networks that share its head."""
