"""``Value``: one serialized value in Redis."""

from __future__ import annotations

import copy
from typing import Any

from kombu import compression as compressors

from celery_lockable.errors import ConfigurationError, LockableError
from celery_lockable.objects.shared_object import Expiry, SerializedObject
from celery_lockable.runtime import RedisSource


def _compressor(compression: str | bool | None) -> str | None:
    if not compression:
        return None
    name = "zlib" if compression is True else str(compression).strip().lower()
    try:
        compressors.get_encoder(name)
    except KeyError:
        raise ConfigurationError(
            f"compression must be True or one that kombu has, such as 'zlib', 'bzip2' or 'lzma', not {compression!r}"
        ) from None
    return name


class Value(SerializedObject):
    """One value of any type that the serializer takes. It is ``default`` while nothing is stored."""

    _kind = "value"

    def __init__(
        self,
        name: str,
        *,
        default: object = None,
        compression: str | bool | None = None,
        serializer: str = "json",
        expire: Expiry = None,
        redis: RedisSource | None = None,
    ) -> None:
        super().__init__(name, serializer=serializer, expire=expire, redis=redis)
        self._default, self._compression = default, _compressor(compression)

    @property
    def value(self) -> Any:
        data = self._read("get")
        if data is None:
            return copy.deepcopy(self._default) if isinstance(self._default, (list, dict, set)) else self._default
        if self._compression:
            try:
                data = compressors.decompress(data, self._compression)
            except Exception as error:  # each library has its own
                raise LockableError(f"{self!r} was not written with compression={self._compression!r}") from error
        return self._codec.load(data)

    @value.setter
    def value(self, value: Any) -> None:
        data = self._codec.dump(value)
        self._write(("SET", compressors.compress(data, self._compression)[0] if self._compression else data))
