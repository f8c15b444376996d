from __future__ import annotations

import math
import os
from collections.abc import Iterable

from . import _native
from ._errors import Error
from ._group import Member, Place
from ._types import Address, Seconds, address_blocks, address_text

# How much sooner than the round's end its consequences can be seen, in seconds.
NEWS_DELAY = 0.5


class RoundPlace(Place):
    """What the blocking and the asyncio forms of a round have in common."""

    def __init__(self, round: _native.Round, group: _native.Group) -> None:
        super().__init__(group)
        self._round = round

    @property
    def number(self) -> int:
        """Counts from 0, and rises with each round. Numbers may be skipped."""
        return self._round.number

    @property
    def run(self) -> int:
        """Random, and the same until the job is started afresh. Only the numbers of one run can be compared."""
        return self._round.run

    @property
    def restarts(self) -> int:
        """How many of the job's earlier rounds have failed."""
        return self._round.restarts

    @property
    def store_address(self) -> str:
        """The address of a store that is fresh for this round."""
        return self._round.address

    @property
    def ended(self) -> str | None:
        """Why the round is over, or `None` while it runs. Look at it between steps of long work."""
        end = self._round.end()
        return end and end[1]

    @property
    def end_kind(self) -> str | None:
        """The same in a word: finished, grown, displaced, stopped, restarted, failed, left, lost or broken."""
        end = self._round.end()
        return end and end[0]


class Round(RoundPlace, Member):
    """One round of a `Job`, with the collectives of a `Group`. They raise once the round has ended.

    A `with` block ends with `finish`, or after an exception with `fail`. An `Error` that the round's
    end has caused, as when a member is lost, stops there, so that the loop goes on to the next round.
    """

    def wait(self, timeout: Seconds | None = None) -> str | None:
        """Waits for the round's end, for at most `timeout`, and returns `ended`."""
        self._round.wait_for_end(math.inf if timeout is None else timeout).wait()
        return self.ended

    def finish(self) -> None:
        """Says that this member's work is done. The job succeeds once every member of one round has."""
        self._group.end(None).wait()

    def fail(self, reason: str) -> None:
        """Ends the round for every member, which uses one of the job's restarts."""
        self._group.end(str(reason)).wait()

    def __enter__(self) -> Round:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if os.getpid() != self._pid:
            return False
        is_consequence = isinstance(error, Error) and self.wait(NEWS_DELAY) is not None
        self._group.end(self._reason(error)).wait()
        return is_consequence


class Membership:
    """What the blocking and the asyncio forms of a job have in common."""

    def __init__(
        self,
        name: str,
        nodes: int | tuple[int, int],
        *,
        store: Address | None = None,
        rank: int | None = None,
        max_restarts: int | None = None,
        settle: Seconds = 3,
        timeout: Seconds = 600,
        silence: Seconds = 10,
        grace: Seconds = 30,
        host: bool | None = None,
        allow: str | Iterable[str] = (),
        advertise: str | None = None,
    ) -> None:
        settings = {
            "rank": rank,
            "max_restarts": max_restarts,
            "settle": settle,
            "timeout": timeout,
            "silence": silence,
            "grace": grace,
            "host": host,
            "insists": False,
            "allow": address_blocks(allow),
            "advertise": advertise,
            "command": [],
            "is_named": True,
        }
        nodes = (nodes, nodes) if isinstance(nodes, int) else nodes
        self._job, self._pid = _native.Job(name, nodes, address_text(store), settings), os.getpid()
        self._last: _native.Group | None = None


class Job(Membership):
    """This process's part in a job that goes on while members come and go. It is an iterator of `Round`s.

    Asking for the next round finishes the last one, unless that has ended. The iteration stops when
    every member of some round has finished. A `with` block ends with `leave`.

    `nodes` is the number of members, or the least and the most. `store` is the coordinator, with the
    default of `Store`, or `etcd://HOST:PORT,…`. With `host`, this process starts the coordinator if
    that address is its own and nobody answers there. `max_restarts` has no limit by default, and `grace`
    is how long this member may take to ask for the next round. The other settings are those of
    `musterpoint run`.
    """

    def __iter__(self) -> Job:
        return self

    def __next__(self) -> Round:
        if self._last:
            self._last.end(None).wait()
        _, round = self._job.next_round(math.inf).wait()
        if not round:
            raise StopIteration
        self._last = round[1]
        return Round(*round)

    def leave(self) -> None:
        """Leaves the job. If this member is in a round, that ends."""
        self._job.leave().wait()

    def __enter__(self) -> Job:
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:
            self.leave()
