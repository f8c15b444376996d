"""torchrun's rendezvous as one of our elastic jobs. Each agent counts its own restarts."""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import os
import socket
import sys

from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from .. import Error, JobStopped, Round, Timeout, _native
from .attempt import POLL_SECONDS, Attempt

log = logging.getLogger("musterpoint")

DEFAULT_PORT = 29400
# torchrun's default for the time that workers get to stop, and what killing them may add.
SHUTDOWN_SECONDS, KILL_SECONDS = 30, 10
TIMES = {"join_timeout": 600.0, "last_call_timeout": 3.0, "keep_alive_interval": 5.0, "keep_alive_max_attempt": 2.0}
# torchrun adds the first itself, and the others bound steps that take no time here.
UNUSED = {"timeout", "read_timeout", "close_timeout", "heartbeat_timeout"}


def read_numbers(parameters: rendezvous.RendezvousParameters) -> dict[str, float]:
    for key in parameters.config.keys() - TIMES.keys() - UNUSED - {"is_host"}:
        log.warning("--rdzv-conf: the musterpoint back end has no setting %r", key)
    numbers = {}
    for key, default in TIMES.items():
        try:
            numbers[key] = float(parameters.get(key, default))
        except ValueError:
            raise ValueError(f"--rdzv-conf: {key} must be a number, not {parameters.get(key)!r}") from None
    return numbers


def command_line() -> argparse.Namespace:
    """torchrun's own, or an empty one if some other program has started the agent."""
    from torch.distributed.run import get_args_parser

    try:
        with contextlib.redirect_stderr(io.StringIO()):
            arguments: argparse.Namespace = get_args_parser().parse_known_args()[0]
    except SystemExit:
        return argparse.Namespace()
    return arguments


def script_of(arguments: argparse.Namespace) -> list[str]:
    """The script and its arguments."""
    return [arguments.training_script, *arguments.training_script_args] if vars(arguments) else sys.argv


def grace_of(arguments: argparse.Namespace) -> float:
    stated = getattr(arguments, "shutdown_timeout", None) or os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    return float(stated or SHUTDOWN_SECONDS) + KILL_SECONDS


class Handler(rendezvous.RendezvousHandler):  # type: ignore[misc]
    def __init__(self, parameters: rendezvous.RendezvousParameters) -> None:
        numbers, is_host = read_numbers(parameters), parameters.get_as_bool("is_host")
        store, arguments = parameters.endpoint or "", command_line()
        if "://" not in store and "," not in store:
            store = "({}, {})".format(*parse_rendezvous_endpoint(store, DEFAULT_PORT))
        settings = {
            "rank": None,
            "max_restarts": None,
            "settle": numbers["last_call_timeout"],
            "timeout": numbers["join_timeout"],
            "silence": numbers["keep_alive_interval"] * numbers["keep_alive_max_attempt"],
            "grace": grace_of(arguments),
            "host": is_host is not False,
            "insists": is_host is True,
            "allow": [],
            "advertise": parameters.local_addr,
            "command": script_of(arguments),
            "is_named": parameters.run_id.strip() not in ("none", ""),
        }
        self._is_named = settings["is_named"]
        self._run_id: str = parameters.run_id
        self._timeout, self._is_closed = numbers["join_timeout"], False
        self._job = _native.Job(self._run_id, (parameters.min_nodes, parameters.max_nodes), store, settings)
        self._attempt: Attempt | None = None

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "musterpoint"

    def get_run_id(self) -> str:
        return self._run_id

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        if self._attempt:
            # If the round has ended already, that stands.
            self._attempt.round.fail("a worker has failed")
        try:
            self._attempt = attempt = Attempt(self._next_round(), self._timeout)
        except Timeout as error:
            raise rendezvous.RendezvousTimeoutError(str(error)) from None
        except JobStopped as error:
            raise rendezvous.RendezvousClosedError(str(error)) from None
        except Error as error:
            raise rendezvous.RendezvousError(str(error)) from None
        workers_store = rendezvous.RendezvousStoreInfo(*attempt.round._round.store)
        return rendezvous.RendezvousInfo(attempt, attempt.round.rank, attempt.round.size, workers_store)

    def _next_round(self) -> Round:
        while True:
            goes_on, round = self._job.next_round(POLL_SECONDS).wait()
            reason = self._attempt and self._attempt.why_closed()
            if reason:
                raise rendezvous.RendezvousClosedError(reason)
            if round:
                return Round(*round)
            if not goes_on and not self._is_named and not self._attempt:
                raise rendezvous.RendezvousClosedError(
                    "this node has run nothing: it was a spare of a job with no --rdzv-id, which has now succeeded"
                )
            if not goes_on:
                # torchrun would exit with 1 for any exception, its own graceful one included.
                log.warning("the job has finished without this spare node")
                raise SystemExit(0)

    def num_nodes_waiting(self) -> int:
        """Anything above 0 makes the agent start its workers again."""
        if not self._attempt or not self._attempt.round.ended:
            return 0
        log.warning("round %d has ended: %s", self._attempt.round.number, self._attempt.round.ended)
        if self._attempt.round.end_kind == "grown":
            self._attempt.line_up()
        return 1

    def is_closed(self) -> bool:
        return self._is_closed

    def set_closed(self) -> None:
        """As with torchrun's own back ends, a node that gives up ends the job."""
        self._is_closed = True
        if self._attempt and not self._attempt.has_succeeded:
            self._attempt.close_job(f"the node on {socket.gethostname()} has failed, with no restart left")
            # The members would hear that without a coordinator too, but only it can tell the spares.
            self._job.stop(f"the node on {socket.gethostname()}, which has failed with no restart left").wait()

    def shutdown(self) -> bool:
        self.set_closed()
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.disconnect()
            if attempt.round.end_kind == "finished":
                # The coordinator has to hear that, for the spares' sake.
                self._job.next_round(self._timeout).wait()
        self._job.leave().wait()
        return True
