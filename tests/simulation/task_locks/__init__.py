"""A smaller world for ``lock_until="succeeded"``. It has the real task locks, beside the real scheduler.

charges.py          what a seed asks for, and the callers
lock_worker.py      a worker that takes each call through its real limits, and runs its body as a pool does
lock_checks.py      the promises
"""
