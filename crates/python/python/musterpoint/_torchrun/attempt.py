"""One round, as the store that torchrun's agent is given."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from .. import Error, Round, RoundEnded, Store, Timeout

POLL_SECONDS = 0.1
# For what is only a courtesy to the other agents, at a store that may be gone.
BRIEF_SECONDS = 2
EXIT_BARRIER = "torchelastic/agent/terminal_state"
CLOSED = "musterpoint/closed"


def as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


class Attempt:
    def __init__(self, round: Round, timeout: float) -> None:
        self.round, self.timeout = round, timedelta(seconds=timeout)
        self.has_succeeded = False
        self._store = Store(round.store_address, timeout=timeout)

    def line_up(self) -> None:
        """An agent that stopped its workers too soon would fail the others', which costs them a restart."""
        with suppress(Error):
            self._store.barrier("musterpoint/restarting", self.round.size, timeout=BRIEF_SECONDS)

    def close_job(self, reason: str) -> None:
        with suppress(Error):
            self._store._client().with_timeout(BRIEF_SECONDS).compare_set(CLOSED, b"", reason.encode()).wait()
        self.round.fail(reason)

    def why_closed(self) -> str | None:
        """What an agent that has given up has left here."""
        # A lead that has fallen silent would make this wait.
        if self.round.end_kind != "lost":
            with suppress(Error):
                reason = self._store._client().with_timeout(BRIEF_SECONDS).try_get(CLOSED).wait()
                return None if reason is None else repr(reason)[2:-1]
        return None

    def disconnect(self) -> None:
        self._store.close()

    # The rest is what the agent calls.

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout

    def set(self, key: str, value: str | bytes) -> None:
        self._store.set(key, as_bytes(value))

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        self._store.multi_set(zip(keys, map(as_bytes, values)))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        deadline = time.monotonic() + self.timeout.total_seconds()
        while True:
            try:
                return self._store.multi_get(keys, timeout=BRIEF_SECONDS)
            except Timeout:
                if time.monotonic() >= deadline:
                    raise
                if self.round.end_kind in ("lost", "left"):
                    raise RoundEnded(str(self.round.ended)) from None

    def add(self, key: str, amount: int) -> int:
        """The exit barrier is the one sign that this node's workers have succeeded. The round replaces it."""
        if not key.startswith(EXIT_BARRIER):
            return self._store.add(key, amount)
        self.has_succeeded = True
        self.round.finish()
        return 0

    def wait(self, keys: Sequence[str]) -> None:
        if not self.has_succeeded:
            self.multi_get(keys)
            return
        # With no limit: at a timeout torchrun would leave, which ends the others' work, and exit with 0.
        self.round.wait()
        if self.round.end_kind != "finished":
            raise RoundEnded(str(self.round.ended))
