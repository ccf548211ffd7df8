"""Benchmarks: run `pytest bench/ --benchmark-only`."""
