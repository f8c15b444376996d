from __future__ import annotations

import os
from collections.abc import Iterable

from . import _native

# Importing `typing` would take longer than all the rest of this package.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import timedelta
    from typing import Any as Any
    from typing import Union

    Value = Union[bytes, bytearray, memoryview]
    Key = Union[str, Value]
    Keys = Union[Key, Iterable[Key]]
    Seconds = Union[float, timedelta]
    Address = Union[str, tuple[str, int]]
else:
    Any = Value = Key = Keys = Seconds = Address = object


def address_text(address: Address | None) -> str:
    """With none given, the store that the launcher has named."""
    if isinstance(address, str):
        return address
    if isinstance(address, tuple) and len(address) == 2:
        # This spelling takes an IPv6 host with or without brackets.
        return f"({address[0]}, {address[1]})"
    if address is not None:
        raise TypeError(f"an address must be str or (host, port), not {type(address).__name__}")
    store, host, port = (os.environ.get(n, "").strip() for n in ("MUSTERPOINT_STORE", "MASTER_ADDR", "MASTER_PORT"))
    return store or _native.master(host or "127.0.0.1", port or None)


def address_blocks(allow: str | Iterable[str]) -> list[str]:
    return allow.split(",") if isinstance(allow, str) else list(allow)
