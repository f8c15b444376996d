"""Waits for the standbys of `--preload`, which announce themselves to nobody."""

import time

import psutil
from programs import Process


def ready_standbys(launcher: Process, workers: int) -> list[psutil.Process]:
    """Call it once the round's workers are running. A standby is ready when it has come to rest."""
    deadline, before = time.monotonic() + 200, None
    while True:
        assert time.monotonic() < deadline and launcher.poll() is None, "the standbys should be ready by now"
        time.sleep(0.1)
        # After the watchdog and the workers.
        standbys = sorted(psutil.Process(launcher.pid).children(), key=lambda child: child.create_time())[1 + workers :]
        state = [(each.status(), each.num_ctx_switches()) for each in standbys]
        if len(state) == workers and state == before and {status for status, _ in state} == {"sleeping"}:
            return standbys
        before = state
