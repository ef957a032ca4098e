"""``celery lockable``. Every ``celery`` command imports this, so its subcommands are imported only when it is used."""

from __future__ import annotations

import click
from celery.bin.base import handle_preload_options

__all__ = ["lockable"]


class _LazyGroup(click.Group):
    """A group that imports its commands when click first asks for one."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        from celery_lockable.cli import changing, looking, serving

        for module in (changing, looking, serving):
            self.commands.update({str(it.name): it for it in vars(module).values() if isinstance(it, click.Command)})
        return super().list_commands(ctx)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands[cmd_name] if cmd_name in self.list_commands(ctx) else None


@click.group(cls=_LazyGroup)
@click.pass_context
@handle_preload_options  # type: ignore[untyped-decorator]
def lockable(context: click.Context, **preload_options: object) -> None:
    """Inspect and manage locks, lanes and serial queues."""
