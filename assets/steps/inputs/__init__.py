"""Model input steps: features, market data, labels, splits, embeddings and sequences."""
