"""What runs inside a worker. Celery's private parts are used here and nowhere else.

A guarded message passes through ``gate``, ``admission``, ``delivery`` and ``pool``, in that order.
"""
