from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from . import _native
from ._errors import Error
from ._types import Address, Any, Key, Keys, Seconds, Value, address_text


def pairs_of(values: Mapping[Any, Value] | Iterable[tuple[Key, Value]]) -> list[tuple[Key, Value]]:
    return [(key, value) for key, value in (values.items() if isinstance(values, Mapping) else values)]


class Store:
    """A client of a store, Musterpoint's or PyTorch's. It waits for the store if that is not up yet.

    `address` defaults to `MUSTERPOINT_STORE`, then `MASTER_ADDR` and `MASTER_PORT`, then
    127.0.0.1:29500. `timeout` bounds connecting, and then each call.

    Threads may share one. In another process, forked or given it by pickling, it connects afresh.
    It never reconnects otherwise, since a store that has restarted has lost its keys.
    """

    def __init__(self, address: Address | None = None, *, timeout: Seconds = 300) -> None:
        self._address, self._timeout = address_text(address), timeout
        self._prefixes: tuple[Key, ...] = ()
        self._clients: dict[int, _native.Client] | None = {}
        self._client()

    def _client(self) -> _native.Client:
        clients = self._clients
        if clients is None:
            raise Error("this store is closed")
        client = clients.get(os.getpid())
        if client is None:
            client = _native.connect(self._address, self._timeout, True).wait()
            for prefix in self._prefixes:
                client = client.with_prefix(prefix)
            clients[os.getpid()] = client
        return client

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_clients": {}}

    def __repr__(self) -> str:
        return f"Store({self._address!r})"

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnects, once the calls in progress have ended and every `with_prefix` view is closed too."""
        self._clients = None

    def with_prefix(self, prefix: Key) -> Store:
        """A view on the same connection whose keys are under `prefix`, as with PyTorch's `PrefixStore`."""
        view = object.__new__(type(self))
        clients = {os.getpid(): self._client().with_prefix(prefix)}
        view.__dict__ = self.__dict__ | {"_clients": clients, "_prefixes": (*self._prefixes, prefix)}
        return view

    def set(self, key: Key, value: Value) -> None:
        """Sets a key. When this returns, the store has it."""
        self._client().set(key, value).wait()

    def multi_set(self, values: Mapping[Any, Value] | Iterable[tuple[Key, Value]]) -> None:
        """Sets several keys at once."""
        self._client().multi_set(pairs_of(values)).wait()

    def append(self, key: Key, value: Value) -> None:
        """Appends to a key's value. An absent key counts as empty."""
        self._client().append(key, value).wait()

    def add(self, key: Key, amount: int = 1) -> int:
        """Adds to a counter, which is stored as decimal text, and returns the sum. An absent key counts as 0."""
        return self._client().add(key, amount).wait()

    def compare_set(self, key: Key, expected: Value, desired: Value) -> bytes:
        """Sets a key if its value is `expected`, or if it is absent and `expected` is empty.

        Returns the value that it then has. For a key that stays absent, that is empty.
        """
        return self._client().compare_set(key, expected, desired).wait()

    def delete(self, key: Key) -> bool:
        """Deletes a key, and returns whether it was there."""
        return self._client().delete(key).wait()

    def get(self, key: Key, *, timeout: Seconds | None = None) -> bytes:
        """Waits for a key, and returns its value."""
        return self._client().get(key, timeout).wait()

    def try_get(self, key: Key) -> bytes | None:
        """Returns a key's value, or `None` if it is absent."""
        return self._client().try_get(key).wait()

    def multi_get(self, keys: Keys, *, timeout: Seconds | None = None) -> list[bytes]:
        """Waits for all of `keys`, and returns their values in that order."""
        return self._client().multi_get(keys, timeout).wait()

    def check(self, keys: Keys) -> bool:
        """Returns whether all of `keys` are there now."""
        return self._client().check(keys).wait()

    def wait(self, keys: Keys, *, timeout: Seconds | None = None) -> None:
        """Waits for all of `keys`. A `Timeout` has the absent ones."""
        self._client().wait(keys, timeout).wait()

    def barrier(self, key: Key, size: int, *, timeout: Seconds | None = None) -> None:
        """Waits until `size` callers have come to `key`. Use each key once."""
        self._client().barrier(key, size, timeout).wait()

    def num_keys(self) -> int:
        """Returns the number of keys in the whole store."""
        return self._client().num_keys().wait()

    def list_keys(self) -> list[bytes]:
        """Returns the keys under this view's prefix, without that."""
        return self._client().list_keys().wait()

    def queue_push(self, queue: Key, item: Value) -> None:
        """Adds an item at the back of a queue. Give a queue a name that no key has."""
        self._client().queue_push(queue, item).wait()

    def queue_pop(self, queue: Key, *, timeout: Seconds | None = None) -> bytes:
        """Waits for a queue's first item, and takes it. If that is interrupted, no item is lost."""
        return self._client().queue_pop(queue, timeout).wait()

    def try_queue_pop(self, queue: Key) -> bytes | None:
        """Takes a queue's first item, or returns `None` if it is empty."""
        return self._client().try_queue_pop(queue).wait()

    def queue_len(self, queue: Key) -> int:
        """Returns the number of items in a queue."""
        return self._client().queue_len(queue).wait()
