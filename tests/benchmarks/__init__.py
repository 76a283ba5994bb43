"""Benchmarks against other libraries. `python -m tests.benchmarks --help` lists the suites."""
