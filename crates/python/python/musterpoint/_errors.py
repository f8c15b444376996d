from __future__ import annotations

from collections.abc import Iterable


class Error(Exception):
    """The base of Musterpoint's exceptions. A wrong argument is a `TypeError` or a `ValueError` instead."""

    missing_ranks: list[int]
    """The ranks that never came, went, or failed."""
    missing_keys: list[bytes]
    """The keys that a wait still lacked."""

    def __new__(cls, message: str, ranks: Iterable[int] = (), keys: Iterable[bytes] = ()) -> Error:
        # An `OSError` would take the first two of these for a number and a text.
        return super().__new__(cls, message)

    def __init__(self, message: str, ranks: Iterable[int] = (), keys: Iterable[bytes] = ()) -> None:
        super().__init__(message)
        self.missing_ranks, self.missing_keys = list(ranks), list(keys)


class Timeout(Error, TimeoutError):
    """A deadline has passed. `missing_ranks` or `missing_keys` says what for, if the store has answered."""


class Disconnected(Error, ConnectionError):
    """The store is lost, or has turned this client away."""


class MemberLost(Error):
    """A member has exited, fallen silent or aborted, which fails its group."""


class RoundEnded(Error):
    """The round is over, and its job may have another."""


class JobFailed(Error):
    """A round has failed with no restart left."""


class JobStopped(Error):
    """An operator has stopped the job."""


class LockLost(Error):
    """A lock was not held right up to its release, and another may have had it."""
