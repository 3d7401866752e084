"""Benchmarks, each run as `PYTHONPATH=tests python -m benchmarks.NAME`."""
