"""Lets a process run the package's blocking code, such as ``operations.purge``. Each wait gives way to the clock."""

from functools import partial
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent, greenlet

from celery_lockable.store.commands import Command, ignore

#: The name of the script that runs its arguments as one ordinary command.
PLAIN = "plain command"


class BlockingCode(greenlet):
    is_abandoned = False

    def abandon(self):
        """Unwind it. As in a killed process, its ``finally`` blocks reach nobody."""
        self.is_abandoned = True
        self.throw()


async def blocking(process, function, *arguments, **options):
    code = BlockingCode(partial(function, *arguments, **options))
    process.world.blocking_code.append(code)
    awaited = code.switch()
    while not code.dead:
        awaited = code.switch(await awaited)
    return awaited


def is_blocking():
    return isinstance(getcurrent(), BlockingCode)


def wait_for(awaitable):
    """What ``await`` does, for blocking code."""
    if getcurrent().is_abandoned:
        raise GreenletExit
    return getcurrent().parent.switch(awaitable)


class BlockingServer:
    """It stands in for a process's ``Server``. ``ask`` takes a command and returns Redis's reply."""

    is_cluster = False
    #: Only a call with a first countdown is found by a scan, and no plan has one.
    client = SimpleNamespace(scan_iter=lambda **_: ())

    def __init__(self, ask=wait_for):
        self._ask = ask

    def send(self, command):
        return self._ask(Command(command.script, command.keys, command.args, lambda reply: reply))

    def send_all(self, commands):
        return [self.send(command) for command in commands]

    def run(self, script, keys, *arguments):
        return self.send(Command(script, keys, arguments, ignore))

    def execute(self, *commands):
        return [self.run(PLAIN, (), *words) for words in commands]
