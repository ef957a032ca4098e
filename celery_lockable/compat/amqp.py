"""Reading from a py-amqp connection, and hearing of one channel's error."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from amqp import Channel, Connection, spec

NEEDS = [("amqp", "Channel._callbacks")]
CONNECTION_NEEDS = ("transport._read_buffer",)


def has_unread_frames(connection: Connection) -> bool:
    """Whether bytes have arrived that do not make the socket readable, because TLS or py-amqp buffers them."""
    return bool(connection.transport._read_buffer or (connection.ssl and connection.sock.pending()))


def read_frames(connection: Connection) -> None:
    """Handle the frames that have arrived. It waits only for the rest of a frame that has begun."""
    if not has_unread_frames(connection):
        with suppress(TimeoutError):
            connection.blocking_read(timeout=0)
    while has_unread_frames(connection):
        connection.blocking_read()


def catch_channel_error(channel: Channel, on_error: Callable[[str], None]) -> None:
    """Send this channel's errors to ``on_error``. py-amqp would raise them in whichever channel awaits a reply."""

    def on_close(code: int, text: str, *method: int) -> None:
        on_error(text)
        channel.send_method(spec.Channel.CloseOk)
        if not channel.is_closing:
            channel.collect()  # which also ends any wait for a reply on it

    channel._callbacks[spec.Channel.Close] = on_close
