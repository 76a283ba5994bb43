"""Functionality shared by all results: saving, loading, and queries on node tables."""
