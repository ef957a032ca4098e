"""Benchmarks beside plain Celery and the peers: ``python -m benchmarks``."""
