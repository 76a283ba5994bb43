"""Wrappers of fsspec file systems that add atomic writes, retries and error classification."""
