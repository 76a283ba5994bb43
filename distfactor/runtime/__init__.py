"""Process-level utilities: configuration, threads, progress reporting and row partitioning."""
