import pytest
import redis

from celery_lockable.store.commands import Service
from celery_lockable.store.packing import pack
from celery_lockable.store.semaphores import Kind

CONNECTION = redis.Connection(encoding_errors="surrogateescape")


@pytest.mark.parametrize(
    "word", ["", "a b\r\n", "blåbær", "\udcff", b"\x00\xff", 0, -(2**70), 0.1, "x" * 511, "x" * 512, Kind.READ]
)
def test_a_command_is_packed_as_redis_py_packs_it(word):
    commands = [("ECHO", word), (b"PING",)]
    assert pack(commands, CONNECTION.encoder.encode) == [b"".join(CONNECTION.pack_commands(commands))]


def test_a_large_batch_goes_in_pieces():
    commands = [("ECHO", "x" * 100_000)] * 3
    pieces = pack(commands, CONNECTION.encoder.encode)
    assert len(pieces) > 3 and b"".join(pieces) == b"".join(CONNECTION.pack_commands(commands))


@pytest.mark.parametrize("word", [None, True, Service.BROKER])
def test_what_redis_py_refuses_is_refused(word):
    with pytest.raises(redis.DataError):
        pack([("ECHO", word)], CONNECTION.encoder.encode)
