"""Refinement of a finished tree by moving nodes between its leaves."""
