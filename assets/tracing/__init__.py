"""Lineage queries, their result types and their text rendering.

The queries read only stored metadata. Models and steps are loaded only to verify a row or archive its lineage.
"""
