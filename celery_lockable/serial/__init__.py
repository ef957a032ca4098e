"""Serial queues: each is read by one worker, its owner, which runs one message at a time.

``ownership`` wins a queue, by a ``plan`` that every worker makes from the roster in ``owners``. A transport's reader
then fetches the queue's messages, and ``owned_queue`` delivers them in turn.
"""

from celery_lockable.serial.ownership import SerialQueues

__all__ = ["SerialQueues"]
