"""The form in which the scheduler keeps a message."""

import pytest

from celery_lockable.model.header import MalformedHeader
from celery_lockable.model.stored_message import StoredMessage

MESSAGE = StoredMessage(
    "", "celery", "application/json", "utf-8", {"lang": "py", "id": "é\n"}, {"priority": 3}, b"\xff\n[]"
)
FORMAT_1 = b'["","celery","application/json","utf-8",{"lang":"py","id":"\\u00e9\\n"},{"priority":3}]\n\xff\n[]'
FORMAT_2 = b"SCy+LspOiwYJkZzEwGbFlBoYpFrG5IHtLijKBEZcSSUw2GpjAYS5Gx4=\n\xff\n[]"


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2, MESSAGE.encode()], ids=["format 1", "format 2", "now"])
def test_a_stored_message_is_read_back_unchanged(stored):
    assert StoredMessage.decode(stored) == MESSAGE


@pytest.mark.parametrize("stored", [b"", b"1", b"1234", b"\xff", b"[1]", FORMAT_2[:20], FORMAT_2[4:]])
def test_anything_else_is_refused_as_malformed(stored):
    with pytest.raises(MalformedHeader):
        StoredMessage.decode(stored)
