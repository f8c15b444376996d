"""Real torchrun, with our back end."""

import itertools
from pathlib import Path

import pytest
from programs import finish, finish_all, line_with, within

WORKER = Path(__file__).with_name("summing.py")
# Process ids repeat from host to host, and OpenMP aborts when it finds its own in shared memory.
HOST = [*"unshare --pid --mount --kill-child sh -ec".split(), 'mount -t tmpfs tmpfs /dev/shm; exec "$@"', "host"]


@pytest.fixture
def node(start, musterpoint_server, tmp_path, monkeypatch):
    """Gives a function that starts the next node. Killing one kills its worker too, as if its host had died."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()
    return lambda flags, *worker: start(
        *HOST,
        *"torchrun --rdzv-backend=musterpoint --rdzv-conf=last_call_timeout=0.1".split(),
        f"--rdzv-endpoint={musterpoint_server.address}",
        *flags.split(),
        *(worker or [WORKER]),
        NODE=next(numbers),
    )


def order_exit(node, code):
    Path("draft").write_text(str(code))
    Path("draft").rename(f"exit-{node}")


def test_a_node_is_added_a_worker_fails_and_a_node_is_lost(node):
    flags = "--nnodes=1:3 --max-restarts=3"
    nodes = [node(flags)]
    line_with(nodes[0], "size 1")
    nodes.append(node(flags))
    for agent in nodes:
        assert line_with(agent, "size") == "size 2, restarts 0\n"
    order_exit(1, 7)
    assert line_with(nodes[1], "size") == "size 2, restarts 1\n"
    line_with(nodes[0], "size 2")
    # The lead, which has the round's store.
    nodes[0].kill()
    line_with(nodes[1], "size 1")
    order_exit(1, 0)
    finish(nodes[1])


@pytest.mark.parametrize("name", ["--rdzv-id=job", ""])
def test_an_agent_hosts_the_coordinator_and_a_spare_of_a_named_job_succeeds(node, musterpoint_server, start, name):
    musterpoint_server.close()
    worker = ["--no-python", "sh", "-c", "echo $RANK/$WORLD_SIZE; until [ -e done ]; do sleep 0.05; done"]
    nodes = [node(f"--nnodes=2 --nproc-per-node=2 {name}", *worker) for _ in range(2)]
    assert {line_with(agent, "/") for agent in nodes * 2} == {f"{rank}/4\n" for rank in range(4)}
    spare = node(f"--nnodes=2 {name}", *worker)
    line_with(start("musterpoint", "status", "--watch"), "spare")
    if not name:
        assert "different arguments" in finish(node("--nnodes=2", *worker, "more"), 1)
    Path("done").touch()
    assert finish_all(nodes) == [""] * 2
    assert finish(spare) == "" if name else "has run nothing" in finish(spare, 1)


def test_a_node_with_no_restart_left_ends_the_job_for_members_and_spares(node, start):
    flags, worker = "--nnodes=2 --rdzv-id=job", ["--no-python", "sh", "-c"]
    waiting = node(f"{flags} --max-restarts=5", *worker, "exec sleep 99")
    failing = node(flags, *worker, "echo working; until [ -e fail ]; do sleep 0.05; done; exit 3")
    line_with(failing, "working")
    spare = node(flags, *worker, "true")
    line_with(start("musterpoint", "status", "--watch"), "spare")
    Path("fail").touch()
    assert "exitcode  : 3" in finish(failing, 1)
    with within(15):
        assert all("with no restart left" in finish(agent, 1) for agent in (waiting, spare))


def test_the_next_round_waits_for_as_long_as_workers_may_take_to_stop():
    from musterpoint._torchrun.handler import grace_of
    from torch.distributed.run import parse_args

    assert [grace_of(parse_args([*flags, "job.py"])) for flags in ([], ["--shutdown-timeout=60"])] == [40, 70]


def test_a_timeout_says_who_has_come(node):
    error = finish(node("--nnodes=2 --rdzv-conf=join_timeout=0.2"), 1)
    assert "RendezvousTimeoutError" in error and "1 of 2 nodes has come" in error
