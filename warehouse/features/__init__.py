"""Features: model inputs, each computed only from data that was available at its origin."""
