"""Processes that start in any order find each other, or learn who is missing and why.

`Store` is a key-value store, `join` forms a group, and `Job` is a series of groups that goes on
while members come and go. `Registry` has discovery and locks for services. `musterpoint.asyncio` has
the same for an event loop.
"""

from . import _fork  # noqa: F401
from ._control import JobControl
from ._errors import Disconnected, Error, JobFailed, JobStopped, LockLost, MemberLost, RoundEnded, Timeout
from ._group import Group, join
from ._job import Job, Round
from ._native import VERSION as __version__  # noqa: F401
from ._native import Entry, View
from ._registry import Lock, Registration, Registry, Watch
from ._server import Server
from ._store import Store

__all__ = [
    "Disconnected",
    "Entry",
    "Error",
    "Group",
    "Job",
    "JobControl",
    "JobFailed",
    "JobStopped",
    "Lock",
    "LockLost",
    "MemberLost",
    "Registration",
    "Registry",
    "Round",
    "RoundEnded",
    "Server",
    "Store",
    "Timeout",
    "View",
    "Watch",
    "join",
]

# Tracebacks and pickles then have the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
