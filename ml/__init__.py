"""Array-level machine learning: backbones, models, training and scores."""
