"""One round at a time and one outcome, whatever happens to a launcher, its workers or its output."""

import fcntl
import json
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from programs import eventually, finish, line_with, port_of, run, running, within

# Ignores SIGTERM, and appends its round to one file for all until it is killed.
WRITER = """
trap '' TERM
echo round $MUSTERPOINT_ROUND pid $$
while :; do echo $MUSTERPOINT_ROUND >>writes; sleep 0.01; done
"""
# Exits with the code that is put in the file for its round and rank.
OBEDIENT = """
echo round $MUSTERPOINT_ROUND of $WORLD_SIZE pid $$
until test -s exit-$MUSTERPOINT_ROUND-$RANK; do sleep 0.02; done
exit $(cat exit-$MUSTERPOINT_ROUND-$RANK)
"""
# Holds a process at its exit, where even SIGKILL does not end it: PTRACE_SEIZE, PTRACE_O_TRACEEXIT.
TRACER = "import ctypes, sys; print(ctypes.CDLL(None).ptrace(0x4206, int(sys.argv[1]), 0, 0x40), flush=True); input()"


@pytest.fixture
def node(hosts, tmp_path, monkeypatch):
    """Gives a function that starts a launcher on a host. The last host has the coordinator."""
    monkeypatch.chdir(tmp_path)
    port_of(hosts[2].start("musterpoint serve --listen *:29400"))

    def start(index, options, script):
        worker = tmp_path / f"worker-{hash(script)}"
        if not worker.exists():
            worker.write_text(script)
        return hosts[index].start(f"musterpoint run -n 1 --store {hosts[2].ipv4}:29400 {options} sh {worker}")

    return start


def pair(node, options, script):
    """Two launchers in round 0, and their workers' process ids."""
    nodes = [node(rank, f"--settle 1m --node-rank {rank} {options}", script) for rank in (0, 1)]
    return nodes, [int(line_with(launcher, "round 0").split()[-1]) for launcher in nodes]


def end(number, rank, code):
    Path(f"exit-{number}-{rank}").write_text(str(code))


def said(launcher, text):
    line = next((line for line in launcher.stderr if text in line), None)
    assert line, f"it has ended without {text!r}"
    return line


def is_gone(pid):
    return not Path(f"/proc/{pid}").exists()


@pytest.mark.parametrize("lost", [0, 1], ids=["lead", "member"])
@pytest.mark.parametrize("fault", ["frozen", "cut"])
def test_the_workers_of_a_lost_launcher_are_dead_before_the_next_round(hosts, node, fault, lost):
    script = WRITER.replace("trap", f"test $RANK = {lost} && trap")
    nodes, _ = pair(node, "--nodes 1:2 --silence 2s --restarts 1", script)
    nodes[lost].send_signal(signal.SIGSTOP) if fault == "frozen" else hosts[lost].cut_off()
    line_with(nodes[1 - lost], "round 1")
    eventually(lambda: Path("writes").read_text().count("1") > 20)
    writes = Path("writes").read_text().split()
    assert writes == sorted(writes)


def test_a_node_whose_worker_outlasts_sigkill_stays_out_and_says_why(node):
    nodes, workers = pair(node, "--nodes 1:2 --restarts 1 --grace 100ms", OBEDIENT)
    with running(sys.executable, "-c", TRACER, workers[1]) as tracer:
        assert tracer.stdout.readline() == "0\n"
        end(0, 0, 3)
        assert "this node stays out" in said(nodes[1], "SIGKILL has not ended rank 1")
        assert "round 1 of 1" in line_with(nodes[0], "round")
    assert "round 2 of 2" in line_with(nodes[1], "round")


def test_a_lead_that_finishes_while_it_is_cut_off_does_not_succeed_beside_the_next_round(hosts, node):
    (lead, other), workers = pair(node, "--nodes 1:2 --silence 2s --restarts 1 --timeout 3s", OBEDIENT)
    end(0, 1, 0)
    eventually(lambda: is_gone(workers[1]))
    # The lead hears of it before the cut, unless the machine is slow, which only makes this easier.
    time.sleep(0.3)
    hosts[0].cut_off()
    end(0, 0, 0)
    eventually(lambda: is_gone(workers[0]))
    line_with(other, "round 1")
    end(1, 0, 0)
    finish(other)
    finish(lead, code=1)


def test_a_lead_that_thaws_leaves_the_jobs_verdict_in_a_shared_log_folder(node):
    (lead, other), _ = pair(node, "--nodes 1:2 --silence 1s --restarts 1 --log-dir logs", OBEDIENT)
    lead.send_signal(signal.SIGSTOP)
    line_with(other, "round 1")
    verdict = eventually(lambda: "".join(path.read_text() for path in Path("logs").rglob("root_cause.json")))
    assert json.loads(verdict)["rank"] == 0
    lead.send_signal(signal.SIGCONT)
    line_with(lead, "round 2")
    assert [path.read_text() for path in Path("logs").rglob("root_cause.json")] == [verdict]


def test_a_spare_takes_over_at_once_from_the_only_member(node):
    options = "--nodes 1 --job j --restarts 1 --silence 1m"
    member = node(0, options, OBEDIENT)
    line_with(member, "round 0")
    spare = node(1, options, OBEDIENT)
    said(spare, "waiting as a spare")
    member.kill()
    with within(5):
        line_with(spare, "round 1")
    end(1, 0, 0)
    finish(spare)


def test_a_job_starts_again_after_every_host_has_lost_its_link_and_its_launcher(hosts, node):
    options = "--nodes 2 --silence 1s"
    nodes, _ = pair(node, options, OBEDIENT)
    for host in hosts[:2]:
        host.cut_off()
    for launcher in nodes:
        launcher.kill()
    eventually(lambda: "out of touch" in hosts[2].run("musterpoint status --store 127.0.0.1:29400"))
    for host in hosts[:2]:
        host.heal()
    with within(10):
        pair(node, options, OBEDIENT)


def test_a_round_runs_on_while_a_warning_waits_for_a_full_stderr(hosts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("worker").write_text(OBEDIENT)
    server = hosts[2].start("musterpoint serve --listen *:29400")
    port_of(server)
    line = f"musterpoint run -n 1 --store {hosts[2].ipv4}:29400 --nodes 2 --silence 1s sh worker"
    nodes = [host.start(line) for host in hosts[:2]]
    for launcher in nodes:
        line_with(launcher, "round 0")
    with open(f"/proc/{nodes[1].pid}/fd/2", "wb", buffering=0) as pipe:
        os.set_blocking(pipe.fileno(), False)
        while pipe.write(b"\n"):
            pass
    server.kill()
    said(nodes[0], "lost the coordinator")
    time.sleep(3)
    for rank in (0, 1):
        end(0, rank, 0)
    said(nodes[1], "lost the coordinator")
    for launcher in nodes:
        finish(launcher)


# Rank 1 writes numbered lines until its launcher takes no more, and notes how many it has written.
FLOOD = f"""
test $MUSTERPOINT_ROUND$RANK = 01 && exec {sys.executable} -uc '
import itertools, os
count = os.open("count", os.O_CREAT | os.O_WRONLY)
for number in itertools.count(1):
    os.write(1, b"%999d\\n" % number)
    os.pwrite(count, b"%9d" % number, 0)'
{OBEDIENT}"""


def blocked_pair(node, options):
    """Two launchers, once the second's worker is held up by a stdout that nobody reads."""
    nodes = [node(rank, f"--nodes 2 --node-rank {rank} {options}", FLOOD) for rank in (0, 1)]
    line_with(nodes[0], "round 0")
    counts = [eventually(lambda: Path("count").exists() and Path("count").read_text())]
    eventually(lambda: counts.append(Path("count").read_text()) or len(set(counts[-10:])) == 1 < len(counts) - 9)
    assert fcntl.fcntl(nodes[1].stdout, fcntl.F_GETPIPE_SZ) < 1000 * int(counts[-1]) < 8 << 20
    return nodes


def test_a_job_restarts_while_nobody_reads_a_launchers_stdout_and_no_line_is_lost(node):
    lead, blocked = blocked_pair(node, "--restarts 1")
    end(0, 0, 3)
    line_with(lead, "round 1")
    for rank in (0, 1):
        end(1, rank, 0)
    finish(lead)
    *flood, last = finish(blocked).splitlines()
    numbers = [int(line[4:]) for line in flood]
    assert numbers == list(range(1, len(numbers) + 1)) and len(numbers) >= int(Path("count").read_text())
    assert last.startswith("[1] round 1")


def test_sigterm_ends_a_launcher_whose_stdout_nobody_reads_and_it_says_what_is_lost(node):
    _, blocked = blocked_pair(node, "--grace 1s")
    blocked.terminate()
    assert blocked.wait(10) == 143
    assert "since stdout has not taken it" in said(blocked, "output is lost")


def test_training_goes_on_when_the_log_folder_has_no_inode_left(tmp_path):
    with ExitStack() as cleanup:
        run("mount", "-t", "tmpfs", "-o", "nr_inodes=3", "tmpfs", tmp_path)
        cleanup.callback(run, "umount", tmp_path)
        line = f"musterpoint run -n 2 --restarts 1 --log-dir {tmp_path} sh -c"
        with running(*line.split(), "echo restarts $TORCHELASTIC_RESTART_COUNT") as launcher:
            stdout, stderr = launcher.communicate()
    assert sorted(stdout.splitlines()) == ["[0] restarts 0", "[1] restarts 0"]
    assert "No space left" in stderr and "restart 1" not in stderr


@pytest.mark.measurement
def test_ten_times_the_launchers_send_about_ten_times_the_bytes(hosts):
    program, sent = os.environ["MUSTERPOINT_OPTIMISED"], []
    for host, count in zip(hosts, (30, 300), strict=False):
        port_of(host.start(f"{program} serve --listen 127.0.0.1:29400"))
        # Heartbeats and reports of progress depend on how long it takes to start so many.
        options = f"--nodes {count} --silence 10m --store 127.0.0.1:29400"
        for launcher in [host.start(f"{program} run -n 1 {options} true") for _ in range(count)]:
            finish(launcher)
        sent.append(int(host.run("cat /sys/class/net/lo/statistics/tx_bytes")))
    print(f"{sent[0]} bytes for 30, and {sent[1] / sent[0]:.1f} times that for 300")
    assert sent[1] <= 13 * sent[0]


@pytest.mark.measurement
def test_a_restart_costs_the_same_beside_two_thousand_other_processes():
    def cpu_seconds():
        line = f"{os.environ['MUSTERPOINT_OPTIMISED']} run -n 2 --restarts 200 sh -c"
        before = os.times()
        run(*line.split(), "test $MUSTERPOINT_ROUND = 200")
        after = os.times()
        return after.children_user + after.children_system - before.children_user - before.children_system

    alone = cpu_seconds()
    with running(
        "sh", "-c", "trap 'kill $all' EXIT; for _ in $(seq 2000); do sleep 99 & all=\"$all $!\"; done; echo; read _"
    ) as crowd:
        crowd.stdout.readline()
        crowded = cpu_seconds()
        crowd.stdin.close()
        crowd.wait()
    print(f"{alone:.2f} s of CPU alone, and {crowded / alone:.2f} times that beside them")
    assert crowded < 1.5 * alone
