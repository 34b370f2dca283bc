"""Frozen pretrained encoders, and the store of their token embeddings."""
