"""Atomic publication and retention of runs."""
