"""Execution plans, and the per-worker state that runs them."""
