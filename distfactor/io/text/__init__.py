"""Delimited text input."""
