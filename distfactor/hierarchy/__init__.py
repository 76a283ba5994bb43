"""Hvsp: a tree of communities from recursive rank-2 splits."""
