"""``celery lockable``."""

import click


@click.group()
def lockable() -> None:
    """Inspect and manage locks, lanes and serial queues."""
