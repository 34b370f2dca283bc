"""Store maintenance: garbage collection, history retention and integrity checks."""
