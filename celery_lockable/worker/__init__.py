"""The parts of the package that run inside a worker. ``bootstep`` builds the parts.

A guarded message goes from ``dispatcher`` through ``admission`` to a ``delivery``. ``lifecycle`` says what a delivery
does next, and ``submission`` runs its body in the pool.
"""
