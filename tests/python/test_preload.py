"""The standbys of `--preload`. That a script cannot tell is in `test_warm_equals_cold.py`."""

import os
import pty
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from programs import eventually, finish, line_with, port_of, run
from standbys import ready_standbys

WAITING = """
import os, subprocess, time, library
def wait():
    print("ready", os.getpid(), subprocess.Popen(["sleep", "99"]).pid); time.sleep(99)
wait()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("site-packages").mkdir()
    Path("site-packages/library.py").touch()
    # It also takes our own package away, which the interpreter does not need.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))


def launch(start, flags, script=WAITING, python="python", **environment):
    Path("job.py").write_text(script)
    return start(*f"musterpoint run {flags} -- {python} job.py".split(), **environment)


def test_the_command_must_be_python_and_the_names_modules():
    assert "is not Python" in run(*"musterpoint run -n 1 --preload library sh job.sh".split(), code=2)
    assert "not a name" in run(*"musterpoint run -n 1 --preload pytorch-lightning python job.py".split(), code=2)


@pytest.mark.parametrize(
    ("modules", "python", "first", "library", "note"),
    [
        ("library", "python", "print(1)", "", "library is not imported ahead, since line 1 of "),
        ("librery", "python", "", "", "librery is not imported ahead"),
        ("library", "python", "", "import os; os.getenv('RANK')", "importing library reads RANK, so the rest"),
        ("library", "python", "", "open('log', 'w')", "importing library calls open log"),
        ("library", "python -S", "", "", "Python has the option -S"),
        # There is no GPU here, so the call fails once it is let through.
        ("torch", "python", "", "import torch\ntry: torch._C._cuda_init()\nexcept Exception: 0", "initialises CUDA"),
    ],
)
def test_the_launcher_says_what_is_not_imported_ahead(start, modules, python, first, library, note):
    Path("site-packages/library.py").write_text(library)
    launcher = launch(start, f"-n 1 --restarts 1 --preload {modules}", first + WAITING, python)
    assert note in next(line for line in launcher.stderr if " musterpoint: --preload: " in line)


def test_the_job_outlives_a_standby_and_nothing_outlives_the_launcher(start):
    launcher = launch(start, "-n 1 --restarts 2 --preload library")
    worker = int(line_with(launcher, "ready").split()[2])
    for kills_standby in (True, False):
        [standby] = ready_standbys(launcher, 1)
        if kills_standby:
            standby.kill()
            standby.wait(10)
        os.kill(worker, signal.SIGKILL)
        worker = int(line_with(launcher, "ready").split()[2])
        assert (worker == standby.pid) != kills_standby

    launcher = launch(start, "-n 1 --restarts 1 --preload library")
    line_with(launcher, "ready")
    ready_standbys(launcher, 1)
    everyone = psutil.Process(launcher.pid).children(recursive=True)
    launcher.kill()
    assert not psutil.wait_procs(everyone, timeout=10)[1]


def test_a_worker_that_was_a_standby_has_its_stacks_and_runs_on_the_lease(start):
    store = f"--store=127.0.0.1:{port_of(start('musterpoint', 'serve', '--listen', '127.0.0.1:0'))}"
    launcher = launch(start, f"-n 1 --nodes 1 --restarts 1 --silence 2s {store} --preload library")
    worker = int(line_with(launcher, "ready").split()[2])
    [standby] = ready_standbys(launcher, 1)
    os.kill(worker, signal.SIGKILL)
    line_with(launcher, f"ready {standby.pid}")
    expected = ["    wait (job.py:4)", "    <module> (job.py:5)"]
    eventually(lambda: run("musterpoint", "stacks", store).splitlines()[1:] == expected)
    launcher.send_signal(signal.SIGSTOP)
    eventually(lambda: standby.status() == "zombie")


def test_an_attached_rank_has_the_terminal():
    # Python overlooks a signal that comes just before a blocking call, until that call returns.
    Path("job.py").write_text("""
import sys, time
print(input("name? ")[::-1], sys.stdin.isatty())
while True:
    time.sleep(0.05)
""")
    pid, terminal = pty.fork()
    if not pid:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execvp("musterpoint", "musterpoint run -n 1 --attach 0 --preload library python job.py".split())
    for awaited, typed in ((b"name? ", b"abc\n"), (b"cba True", b"\x03"), (b"KeyboardInterrupt", b"")):
        seen = b""
        while awaited not in seen:
            seen += os.read(terminal, 1024)
        os.write(terminal, typed)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 130


@pytest.mark.parametrize("version", ["2.1", "2.10", "2.16"])
def test_pytorch_is_imported_ahead_and_no_two_workers_share_a_seed(start, version):
    Path("site-packages/library.py").write_text("import time; AT = time.time()")
    script = """
import os, random, time
import numpy.random, torch, torch._dynamo, library
print("seeds", hash("a"), torch.rand(1).item(), numpy.random.rand(), random.random(), library.AT, os.getpid())
if os.environ["MUSTERPOINT_ROUND"] == "0":
    time.sleep(999)
if os.environ["RANK"] == "1":
    time.sleep(0.5)
    raise SystemExit("no data")
"""
    python = sys.executable if version == "2.16" else f"{os.environ['MUSTERPOINT_CACHE']}/torch-{version}/bin/python"
    launcher = launch(start, "-n 2 --restarts 1 --preload torch", script, python)
    first = [line_with(launcher, "seeds").split()[2:] for _ in range(2)]
    ready_standbys(launcher, 2)
    killed = time.time()
    os.kill(int(first[0][-1]), signal.SIGKILL)
    output = finish(launcher, 1)
    second = [line.split() for line in re.findall(r"seeds (.*)", output)]
    assert [len(set(column)) for column in zip(*first, *second, strict=True)] == [4] * 6
    assert all(float(words[-2]) < killed for words in second), output
    assert (
        re.search(r"its last lines on stderr:\n.*\| no data\n.*exited with code 1", output)
        and "--preload" not in output
    ), output
