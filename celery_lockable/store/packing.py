"""Commands as bytes for Redis. redis-py's own packer took a quarter of the processor time of an uncontended lock."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from celery_lockable.store.commands import Argument

#: A command's name, which is one word, and its arguments.
Words = Sequence[Argument]

#: What announces a word of each length.
_HEADS = [b"$%d" % length for length in range(512)]
#: A socket's timeout is for a whole write, so a large batch goes in pieces of this size.
_PIECE = 65536


def pack(commands: Sequence[Words], encode: Callable[[Argument], bytes]) -> list[bytes]:
    """``encode`` is redis-py's, for whatever is not plain ASCII text, bytes or a whole number."""
    lines = []
    for words in commands:
        lines.append(b"*%d" % len(words))
        for word in words:
            if type(word) is str and word.isascii():
                data = word.encode()
            else:
                data = word if type(word) is bytes else b"%d" % word if type(word) is int else encode(word)
            lines.append(_HEADS[length] if (length := len(data)) < len(_HEADS) else b"$%d" % length)
            lines.append(data)
    lines.append(b"")
    whole = b"\r\n".join(lines)
    return [whole] if len(whole) <= _PIECE else [whole[at : at + _PIECE] for at in range(0, len(whole), _PIECE)]
