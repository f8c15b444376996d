"""The store, groups, jobs and the registry for an event loop. Each call is as in `musterpoint`, and can be cancelled.

Cancelling a collective takes that member out of its group. `musterpoint.Server` needs no other form.
"""

from __future__ import annotations

import math
from collections.abc import Coroutine, Generator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Callable, Generic, TypeVar

from . import _control, _group, _job, _native, _registry, _store
from ._bridge import run
from ._errors import Error
from ._native import View
from ._types import Address, Key, Keys, Seconds, Value, address_text

__all__ = [
    "Group",
    "Job",
    "JobControl",
    "Lock",
    "Registration",
    "Registry",
    "Round",
    "Store",
    "Watch",
    "connect",
    "join",
]

_T = TypeVar("_T")
_Managed = TypeVar("_Managed", bound=AbstractAsyncContextManager[Any])


def _documented_by(blocking: type) -> Callable[[type[_T]], type[_T]]:
    def copy(twin: type[_T]) -> type[_T]:
        for name, method in vars(twin).items():
            if not name.startswith("_"):
                method.__doc__ = getattr(blocking, name).__doc__
        return twin

    return copy


class _Opening(Coroutine[Any, Any, _Managed], Generic[_Managed]):
    """A coroutine that `async with` takes too."""

    def __init__(self, call: _native.Call[_T], wrap: Callable[[_T], _Managed]) -> None:
        async def open() -> _Managed:
            return wrap(await run(call))

        self._opening = open()

    def __await__(self) -> Generator[Any, None, _Managed]:
        return self._opening.__await__()

    def send(self, value: object) -> object:
        return self._opening.send(value)

    def throw(self, *error: Any) -> object:  # noqa: ANN401
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> _Managed:
        self._opened = await self._opening
        return self._opened

    async def __aexit__(self, *error: Any) -> None:  # noqa: ANN401
        await self._opened.__aexit__(*error)


def connect(address: Address | None = None, *, timeout: Seconds = 300) -> _Opening[Store]:
    """Like `musterpoint.Store(address)`. Use it with `await` or `async with`."""
    return _Opening(_native.connect(address_text(address), timeout, False), Store)


def join(
    name: str,
    *,
    size: int | None = None,
    rank: int | None = None,
    store: Address | None = None,
    timeout: Seconds = 300,
    host: bool = False,
) -> _Opening[Group]:
    """Like `musterpoint.join`. Use it with `await` or `async with`."""
    return _Opening(_native.join(name, size, rank, address_text(store), timeout, host), Group)


@_documented_by(_store.Store)
class Store:
    """A client of a store, which any number of tasks may share. `connect` gives one."""

    def __init__(self, client: _native.Client) -> None:
        if not isinstance(client, _native.Client):
            raise TypeError("use `await musterpoint.asyncio.connect(address)`")
        self._open: _native.Client | None = client

    def _client(self) -> _native.Client:
        if self._open is None:
            raise Error("this store is closed")
        return self._open

    async def __aenter__(self) -> Store:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._open = None

    def with_prefix(self, prefix: Key) -> Store:
        return Store(self._client().with_prefix(prefix))

    async def set(self, key: Key, value: Value) -> None:
        await run(self._client().set(key, value))

    async def multi_set(self, values: Mapping[Any, Value] | Iterable[tuple[Key, Value]]) -> None:
        await run(self._client().multi_set(_store.pairs_of(values)))

    async def append(self, key: Key, value: Value) -> None:
        await run(self._client().append(key, value))

    async def add(self, key: Key, amount: int = 1) -> int:
        return await run(self._client().add(key, amount))

    async def compare_set(self, key: Key, expected: Value, desired: Value) -> bytes:
        return await run(self._client().compare_set(key, expected, desired))

    async def delete(self, key: Key) -> bool:
        return await run(self._client().delete(key))

    async def get(self, key: Key, *, timeout: Seconds | None = None) -> bytes:
        return await run(self._client().get(key, timeout))

    async def try_get(self, key: Key) -> bytes | None:
        return await run(self._client().try_get(key))

    async def multi_get(self, keys: Keys, *, timeout: Seconds | None = None) -> list[bytes]:
        return await run(self._client().multi_get(keys, timeout))

    async def check(self, keys: Keys) -> bool:
        return await run(self._client().check(keys))

    async def wait(self, keys: Keys, *, timeout: Seconds | None = None) -> None:
        await run(self._client().wait(keys, timeout))

    async def barrier(self, key: Key, size: int, *, timeout: Seconds | None = None) -> None:
        await run(self._client().barrier(key, size, timeout))

    async def num_keys(self) -> int:
        return await run(self._client().num_keys())

    async def list_keys(self) -> list[bytes]:
        return await run(self._client().list_keys())

    async def queue_push(self, queue: Key, item: Value) -> None:
        await run(self._client().queue_push(queue, item))

    async def queue_pop(self, queue: Key, *, timeout: Seconds | None = None) -> bytes:
        return await run(self._client().queue_pop(queue, timeout))

    async def try_queue_pop(self, queue: Key) -> bytes | None:
        return await run(self._client().try_queue_pop(queue))

    async def queue_len(self, queue: Key) -> int:
        return await run(self._client().queue_len(queue))


@_documented_by(_group.Member)
class _Member(_group.Place):
    async def barrier(self) -> None:
        await run(self._group.barrier())

    async def all_gather(self, value: Value) -> list[bytes]:
        return await run(self._group.all_gather(value))

    async def broadcast(self, value: Value | None = None, *, root: int = 0) -> bytes:
        return await run(self._group.broadcast(value, root))


@_documented_by(_group.Group)
class Group(_Member):
    """Like `musterpoint.Group`. `join` gives one."""

    async def leave(self) -> None:
        await run(self._group.end(None))

    async def abort(self, reason: str) -> None:
        await run(self._group.end(str(reason)))

    async def __aenter__(self) -> Group:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await run(self._group.end(self._reason(error)))


@_documented_by(_job.Round)
class Round(_job.RoundPlace, _Member):
    """Like `musterpoint.Round`, with `async with`."""

    async def wait(self, timeout: Seconds | None = None) -> str | None:
        await run(self._round.wait_for_end(math.inf if timeout is None else timeout))
        return self.ended

    async def finish(self) -> None:
        await run(self._group.end(None))

    async def fail(self, reason: str) -> None:
        await run(self._group.end(str(reason)))

    async def __aenter__(self) -> Round:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        is_consequence = isinstance(error, Error) and await self.wait(_job.NEWS_DELAY) is not None
        await run(self._group.end(self._reason(error)))
        return is_consequence


@_documented_by(_job.Job)
class Job(_job.Membership):
    """Like `musterpoint.Job`, with `async for` and `async with`."""

    def __aiter__(self) -> Job:
        return self

    async def __anext__(self) -> Round:
        if self._last:
            await run(self._last.end(None))
        _, round = await run(self._job.next_round(math.inf))
        if not round:
            raise StopAsyncIteration
        self._last = round[1]
        return Round(*round)

    async def leave(self) -> None:
        await run(self._job.leave())

    async def __aenter__(self) -> Job:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.leave()


@_documented_by(_control.JobControl)
class JobControl(_control.Target):
    """Like `musterpoint.JobControl`."""

    async def stop(self) -> str:
        return await run(self._give("stop"))

    async def restart(self) -> str:
        return await run(self._give("restart"))

    async def drain(self, host: str, *, force: bool = False) -> str:
        return await run(self._give("force_drain" if force else "drain", host))

    async def undrain(self, host: str) -> str:
        return await run(self._give("undrain", host))


@_documented_by(_registry.Registration)
class Registration(_registry.RegistrationBase):
    """Like `musterpoint.Registration`, with `async with`."""

    async def withdraw(self) -> None:
        self._let_go()
        await run(self._native.withdraw())

    async def __aenter__(self) -> Registration:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.withdraw()


@_documented_by(_registry.Lock)
class Lock(_registry.LockBase):
    """Like `musterpoint.Lock`, with `async with`."""

    async def wait_lost(self, timeout: Seconds | None = None) -> str | None:
        return await run(self._native.lost(math.inf if timeout is None else timeout))

    async def release(self) -> None:
        self._let_go()
        await run(self._native.release())

    async def __aenter__(self) -> Lock:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._unless_failing(error):
            await self.release()


@_documented_by(_registry.Watch)
class Watch(_registry.WatchBase):
    """Like `musterpoint.Watch`, with `async for` and `async with`."""

    async def current(self) -> View:
        return self._view(await run(self._native.after(None, self._timeout)))

    async def next(self, timeout: Seconds | None = None) -> View:
        self._given = self._view(await run(self._native.after(self._given, math.inf if timeout is None else timeout)))
        return self._given

    async def close(self) -> None:
        await run(self._native.close())

    def __aiter__(self) -> Watch:
        return self

    async def __anext__(self) -> View:
        _, self._given = await run(self._native.after(self._given, math.inf))
        if self._given is None:
            raise StopAsyncIteration
        return self._given

    async def __aenter__(self) -> Watch:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


@_documented_by(_registry.Registry)
class Registry(_registry.RegistryBase):
    """Like `musterpoint.Registry`. Use `register`, `lock` and `elect` with `await` or `async with`."""

    def register(self, name: str, value: str) -> _Opening[Registration]:
        return _Opening(self._native.register(name, value), Registration)

    def watch(self, name: str) -> Watch:
        return Watch(self._native.watch(name), self._timeout)

    def lock(self, name: str, *, timeout: Seconds | None = None) -> _Opening[Lock]:
        return _Opening(self._native.lock(name, "", timeout), Lock)

    async def try_lock(self, name: str) -> Lock | None:
        lock = await run(self._native.try_lock(name))
        return lock and Lock(lock)

    def elect(self, name: str, value: str, *, timeout: Seconds | None = None) -> _Opening[Lock]:
        return _Opening(self._native.lock(name, value, timeout), Lock)
