"""Notebook views and the static report."""
