"""The causality audit, which checks that every model input depends only on its declared lookback."""
