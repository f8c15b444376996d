from __future__ import annotations

from . import _native
from ._types import Address, Seconds, address_text


class Target:
    """What the blocking and the asyncio forms of a job's control have in common."""

    def __init__(self, job: str | None = None, *, store: Address | None = None, timeout: Seconds = 120) -> None:
        self._target = address_text(store), job, timeout

    def _give(self, order: str, host: str = "") -> _native.Call[str]:
        return _native.steer(*self._target, order, host)


class JobControl(Target):
    """Steers a job from outside. Each call waits for its effect, returns that in words, and uses no restart.

    Without `job`, there must be only one. `store` is the coordinator, with the default of `Store`, or
    `etcd://HOST:PORT,…`. A name that matches nothing raises an `Error` with the names that there are.
    """

    def stop(self) -> str:
        """Ends the job. Its workers get their grace, and its members get `JobStopped`."""
        return self._give("stop").wait()

    def restart(self) -> str:
        """Ends the round that is running, and waits until the next has begun."""
        return self._give("restart").wait()

    def drain(self, host: str, *, force: bool = False) -> str:
        """Takes a host out of the job and keeps it out. Only with `force` may that leave too few nodes."""
        return self._give("force_drain" if force else "drain", host).wait()

    def undrain(self, host: str) -> str:
        """Lets a host that is drained or excluded have a rank again."""
        return self._give("undrain", host).wait()
