from __future__ import annotations

import math
import os
from contextlib import AbstractContextManager, nullcontext, suppress

from . import _native
from ._errors import Error, LockLost, Timeout
from ._native import View
from ._types import Address, Seconds, address_text

# An entry or a lock lasts until it is given up, and not only for as long as a variable has it.
_kept: set[object] = set()


class Claim:
    """What the blocking and the asyncio forms of a registration and of a lock have in common."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        _kept.add(self)

    def _let_go(self) -> None:
        _kept.discard(self)


class RegistrationBase(Claim):
    """What the blocking and the asyncio forms of a registration have in common."""

    def __init__(self, native: _native.Registration) -> None:
        super().__init__()
        self._native = native


class Registration(RegistrationBase):
    """An entry under a name, until `withdraw`, the end of a `with` block, or that of this process."""

    def withdraw(self) -> None:
        """Removes the entry."""
        self._let_go()
        self._native.withdraw().wait()

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:
            self.withdraw()


class LockBase(Claim):
    """What the blocking and the asyncio forms of a lock have in common."""

    def __init__(self, native: _native.Lock) -> None:
        super().__init__()
        self._native = native

    @property
    def fence(self) -> int:
        """Higher than that of any earlier holder. What the lock guards should refuse lower ones."""
        return self._native.fence

    @property
    def held(self) -> bool:
        """Whether it is still held. It turns false before another is granted the lock."""
        return self._native.is_held()

    @staticmethod
    def _unless_failing(error: BaseException | None) -> AbstractContextManager[None]:
        """A loss must not hide the error that ends a block, and `sys.exit(0)` must not hide a loss."""
        ends_well = error is None or (isinstance(error, SystemExit) and not error.code)
        return nullcontext() if ends_well else suppress(LockLost)


class Lock(LockBase):
    """The lock of a name, until `release`, the end of a `with` block, or that of this process.

    It is lost if this process is frozen or cut off for the silence time. A `with` block that would
    have ended well then raises `LockLost`.
    """

    def wait_lost(self, timeout: Seconds | None = None) -> str | None:
        """Waits until it is no longer held, and returns why. Returns `None` after `timeout`."""
        return self._native.lost(math.inf if timeout is None else timeout).wait()

    def release(self) -> None:
        """Releases it. Raises `LockLost` unless it was held right up to now. A second call does nothing."""
        self._let_go()
        self._native.release().wait()

    def __enter__(self) -> Lock:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() == self._pid:
            with self._unless_failing(error):
                self.release()


class WatchBase:
    """What the blocking and the asyncio forms of a watch have in common."""

    def __init__(self, native: _native.Watch, timeout: Seconds) -> None:
        self._native, self._timeout, self._pid = native, timeout, os.getpid()
        self._given: View | None = None

    @staticmethod
    def _view(answer: tuple[bool, View | None]) -> View:
        is_open, view = answer
        if view is None:
            raise Timeout("no new view of the name has come in time") if is_open else Error("this watch is closed")
        return view


class Watch(WatchBase):
    """An iterator of a name's `View`s: the current one, and then one after each change.

    A caller that is slow skips to the newest. It goes on while the store is away, until `close`.
    """

    def current(self) -> View:
        """The newest view. It waits only for the first, and for at most the registry's `timeout`."""
        return self._view(self._native.after(None, self._timeout).wait())

    def next(self, timeout: Seconds | None = None) -> View:
        """The iterator's next view, or `Timeout`."""
        self._given = self._view(self._native.after(self._given, math.inf if timeout is None else timeout).wait())
        return self._given

    def close(self) -> None:
        """Ends the watch, and any loop over it."""
        self._native.close().wait()

    def __iter__(self) -> Watch:
        return self

    def __next__(self) -> View:
        _, self._given = self._native.after(self._given, math.inf).wait()
        if self._given is None:
            raise StopIteration
        return self._given

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:
            self.close()


class RegistryBase:
    """What the blocking and the asyncio forms of a registry have in common."""

    def __init__(self, store: Address | None = None, *, silence: Seconds = 10, timeout: Seconds = 300) -> None:
        self._native = _native.Registry(address_text(store), silence, timeout)
        self._timeout = timeout


class Registry(RegistryBase):
    """Where services find each other by name, and take turns. Any number of threads may share it.

    `store` has the default of `Store`, and may be `etcd://HOST:PORT,…`. `silence` is how long this
    process may be frozen or cut off before its entries and locks go, and `timeout` is how long a call
    waits for the store.
    """

    def register(self, name: str, value: str) -> Registration:
        """Lists `value` under `name`, beside any others."""
        return Registration(self._native.register(name, value).wait())

    def watch(self, name: str) -> Watch:
        """Follows the entries of `name`, and the holder of its lock."""
        return Watch(self._native.watch(name), self._timeout)

    def lock(self, name: str, *, timeout: Seconds | None = None) -> Lock:
        """Waits for the lock of `name`, behind those who asked earlier. `Timeout` names the holder."""
        return Lock(self._native.lock(name, "", timeout).wait())

    def try_lock(self, name: str) -> Lock | None:
        """Like `lock`, but returns `None` if another holds it or waits for it."""
        lock = self._native.try_lock(name).wait()
        return lock and Lock(lock)

    def elect(self, name: str, value: str, *, timeout: Seconds | None = None) -> Lock:
        """Like `lock`, and while this process holds it, watchers see `value` as the leader."""
        return Lock(self._native.lock(name, value, timeout).wait())
