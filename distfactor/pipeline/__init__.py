"""Job files, continuity between runs, and atomic publishing."""
