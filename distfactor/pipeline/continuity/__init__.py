"""Alignment of a run with its predecessor."""
