"""The block store: immutable blocks, and the manifests that list each asset's current blocks."""
