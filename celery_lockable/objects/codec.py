"""From Python values to the bytes in Redis and back, through kombu's serializers."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from typing import Any, TypeAlias

from kombu import serialization
from kombu.exceptions import DecodeError, EncodeError, SerializerNotInstalled
from kombu.utils.encoding import str_to_bytes

from celery_lockable import values
from celery_lockable.errors import ConfigurationError, LockableError

#: A set's member or a mapping's key, as it is read back. It is hashable, and only the user knows its type.
Member: TypeAlias = Any


@dataclass(frozen=True)
class Codec:
    """Encodes and decodes values with one of kombu's serializers."""

    serializer: str

    @classmethod
    def named(cls, name: str) -> Codec:
        known = tuple(serialization.registry.name_to_type)
        return cls(name if name in known else values.choice(name, "serializer", known))

    def dump(self, value: object) -> bytes:
        try:
            data: bytes = str_to_bytes(serialization.dumps(value, self.serializer)[2])
        except (EncodeError, SerializerNotInstalled) as error:
            raise ConfigurationError(f"the {self.serializer} serializer cannot store this value: {error}") from error
        if self == JSON and b'"__type__"' in data:
            try:
                self.load(data)
            except LockableError:
                raise ConfigurationError(
                    "a dict of just __type__ and __value__ could not be read back, as kombu's JSON marks its own "
                    "types with those keys; rename one, or use another serializer"
                ) from None
        return data

    def load(self, data: bytes) -> Any:
        """Decode a value. The bytes never choose their decoder, so nothing is unpickled unless the reader asks."""
        content_type = serialization.registry.name_to_type[self.serializer]
        try:
            return serialization.loads(data, content_type, "binary", accept=[content_type])
        except DecodeError as error:
            raise LockableError(
                f"a stored value is not {self.serializer}; was it written with another serializer or compression?"
            ) from error

    def dump_member(self, member: object) -> bytes:
        """Encode a set's member or a mapping's key, which Redis compares by its bytes."""
        hash(member)
        data = self.dump(member)
        if self.serializer != "pickle":
            return data
        pickler = pickle.Pickler(buffer := io.BytesIO(), protocol=4)
        pickler.fast = True  # or ("a", "a") pickles in two ways, by whether its strings are one object
        pickler.dump(member)
        return buffer.getvalue()

    def load_member(self, data: bytes) -> Member:
        return _hashable(self.load(data))


def _hashable(member: object) -> object:
    """Turn decoded lists back into tuples. A member was hashable, so a list must have gone in as a tuple."""
    return tuple(map(_hashable, member)) if type(member) is list else member


JSON = Codec("json")
