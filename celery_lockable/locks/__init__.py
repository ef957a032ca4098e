"""Locks and semaphores: critical sections across processes, in a task or anywhere else."""

from celery_lockable.locks.holdings import held_by_worker, let_go_under
from celery_lockable.locks.synchronous import Lock, ReadWriteLock, RLock, Semaphore

__all__ = ["Lock", "RLock", "ReadWriteLock", "Semaphore", "held_by_worker", "let_go_under"]
