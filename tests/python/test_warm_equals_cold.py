"""Runs a corpus of jobs with and without `--preload`, and compares their output, files and exit codes."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
from programs import eventually, running
from standbys import ready_standbys

# Every script imports this after its own imports. It holds each round until the standbys are ready.
GATE = """
import os, sys, time
round, rank = os.environ["MUSTERPOINT_ROUND"], os.environ["RANK"]
with open(f"../draft-{rank}", "w") as file:
    print(os.getpid(), getattr(sys.modules.get("probe"), "AT", "inf"), file=file)
os.rename(f"../draft-{rank}", f"../at-{round}-{rank}")
while round == "0" or not os.path.exists("../go"):
    time.sleep(0.01)
"""
# Prints all by which a worker might tell how it was started.
MIRROR = """
import atexit, json, os, resource, signal, sys, threading, traceback
from subprocess import getoutput
import probe, gate
atexit.register(os.write, 1, b"exit handler\\n")
streams = [(s.name, s.mode, s.encoding, s.errors, s.line_buffering, s.write_through, s.seekable())
           for s in (sys.stdin, sys.stdout, sys.stderr)]
main = {k: type(v).__name__ if k in ("__loader__", "__spec__") else str(v)[:200]
        for k, v in vars(sys.modules["__main__"]).items() if k.startswith("__")}
for part in [
    sys.argv, sys.orig_argv, sys.path, str(sys.flags), sys.warnoptions, streams, main, os.getcwd(), sys.stdin.read(),
    dict(os.environ), getoutput("env | sort"), type(os.environ._data).__name__, sorted(sys.path_importer_cache),
    os.getpgrp() == os.getpid(), os.getsid(0) == os.getpid(), open(f"/proc/{os.getppid()}/comm").read(),
    [str(signal.getsignal(n)) for n in range(1, 32)], list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    resource.getrlimit(resource.RLIMIT_NOFILE), os.listdir("/proc/self/fd"), open("/proc/self/cmdline").read(),
    traceback.format_stack(), threading.active_count(), os.umask(0), sorted(set(sys.modules) - {"__future__", "_ast"}),
]:
    os.write(1, f"{json.dumps(part, sort_keys=True)}\\n".encode())
"""
RUN = "run -n 2 --job j --restarts 2 {} -- python job.py"


@dataclass
class Case:
    """`library` is an installed module and `own` one of the user's. `probe` tells when it was imported."""

    script: str
    library: str = ""
    own: str = ""
    is_ahead: bool = True
    line: str = RUN
    code: int = 0
    # Written once the first standbys are ready.
    changes: dict = field(default_factory=dict)


def using(library, use="", **settings):
    return Case(f"import probe, library, gate\n{use}", library, **settings)


def failing(ending, code):
    return Case(f"import probe, gate\n{ending}", line=RUN.replace("-n 2", "-n 1"), code=code)


PER_RANK = "open(f'out-{os.environ[\"RANK\"]}', 'w')"
CORPUS = {
    "mirror": Case(MIRROR, line=f"{RUN} a -b é"),
    "mirror-module": Case(MIRROR, line=RUN.replace("job.py", "-OX utf8 -m job -m")),
    "mirror-folder": Case(MIRROR, line=RUN.replace("job.py", ". x")),
    "mirror-torchrun": Case(
        MIRROR,
        line="torchrun --rdzv-id j --local-addr 127.0.0.1 --max-restarts 2 --nproc-per-node 2 {} job.py $local_rank",
    ),
    "no-site": Case("import probe, gate", line=RUN.replace("job.py", "-S job.py"), is_ahead=False),
    "unclosed-file": Case(f"import os, probe, gate\nout = {PER_RANK}\nfor n in range(1000): print(n, file=out)"),
    "library-file": using(f"import os\nout = {PER_RANK}", "for n in range(1000): print(n, file=library.out)"),
    "library-appends": using("open('imports', 'a').write('once\\n')"),
    "library-reads": using("text = open('data').read()", "print(library.text)", changes={"data": "new"}),
    "library-tries": using(
        "try: print(open('late').read())\nexcept OSError: print('absent')", is_ahead=False, changes={"late": "here"}
    ),
    "library-folder": using(
        "import tempfile\nfolder = tempfile.mkdtemp(dir='.')", "import os; print(os.listdir(library.folder))"
    ),
    "library-copies-variables": using("import os\nseen = os.environ.copy()", "print(sorted(library.seen.items()))"),
    "library-reads-rank": using("import os\nprint(os.getenv('RANK'), os.environb[b'TORCHELASTIC_RESTART_COUNT'])"),
    "library-sets-rank": using(
        "import os\nos.environ['RANK'] += ''; os.environ['ROLE_RANK'] = '7'", "import os; print(os.getenv('ROLE_RANK'))"
    ),
    "library-child": using("import os\nos.system('echo $RANK $MUSTERPOINT_ROUND | tee -a children-$RANK')"),
    "library-thread": using(
        "import threading\nt = threading.Thread(target=lambda: open('threads', 'a').write('x')); t.start(); t.join()"
    ),
    "library-output": using(
        "import atexit, os, warnings\nprint('out'); err = os.dup(2); os.write(err, b'err\\n')\n"
        "warnings.warn('old', stacklevel=2); atexit.register(print, 'once')",
        "import os; os.write(library.err, b'again\\n')",
    ),
    "library-fails-ahead": Case(
        "import probe, library, gate",
        "import os\nprint('trying')\n"
        "assert os.path.exists('../at-0-' + os.getenv('LOCAL_RANK')) == os.path.exists('mended')",
        is_ahead=False,
        changes={"mended": ""},
    ),
    "variable-first": Case(
        "import os\nos.environ['MODE'] = 'on'\nimport probe, library, gate", "import os\nprint(os.getenv('MODE'))"
    ),
    "variable-overwritten": Case(
        "import os\nos.environ['MODE'] = 'on'\nimport probe, library, gate\nprint(os.getenv('MODE'))",
        "import os\nos.environ['MODE'] = 'off'",
        is_ahead=False,
    ),
    "code-first": Case(
        "import os\nos.environ.update(MODE='on')\nimport probe, library, gate",
        "import os\nprint(os.getenv('MODE'))",
        is_ahead=False,
    ),
    "own-module": Case(
        "'A docstring.'\nimport time\nBEGAN = time.time()\nfrom own import *\nimport gate\nprint(resumes)",
        own="import os\nclass A:\n    def f(self): '\\d'\nimport probe\nresumes = os.path.exists('checkpoint')",
        line=RUN.replace("job.py", "-W always job.py"),
        changes={"checkpoint": ""},
    ),
    "script-edited": Case(
        "import probe, library, gate", "print('imported')", is_ahead=False, changes={"job.py": "import probe, gate"}
    ),
    "never-imported": Case("import probe, gate, sys\nprint('library' in sys.modules)", "print('imported')"),
    "exit-code": failing("import sys; sys.exit(5)", 5),
    "exit-text": failing("raise SystemExit('no data')", 1),
    "exception": failing("def load():\n    raise KeyError('shard')\nload()", 1),
    "interrupt": failing("raise KeyboardInterrupt", 130),
    "abort": failing("import os; os.abort()", 134),
}


def observe(case, base, is_warm):
    """Kills the first round, and lets the second run. Gives what a user sees, and whether it was ahead."""
    folder, installed = base / "job", base / "site-packages"
    files = {"job.py": case.script, "__main__.py": case.script, "gate.py": GATE, "own.py": case.own, "data": "old"}
    for place, texts in (
        (folder, files),
        (installed, {"probe.py": "from time import time\nAT = time()", "library.py": case.library}),
    ):
        place.mkdir(parents=True)
        for name, text in texts.items():
            (place / name).write_text(text)
    workers = 1 if "-n 1" in case.line else 2
    line = case.line.format("--preload probe,library" if is_warm else "").split()
    variables = {"PYTHONPATH": installed, "PYTHONDONTWRITEBYTECODE": 1, "PYTEST_CURRENT_TEST": ""}
    with running("env", "-C", folder, "musterpoint", *line, **variables) as launcher:
        launcher.stdin.close()

        def wait_at_gate(round):
            eventually(lambda: len(list(base.glob(f"at-{round}-*"))) == workers)
            if is_warm:
                ready_standbys(launcher, workers)
            return (base / f"at-{round}-0").read_text().split()

        pid, _ = wait_at_gate(0)
        for name, text in case.changes.items():
            (folder / name).write_text(text)
        killed = time.time()
        os.kill(int(pid), signal.SIGKILL)
        _, imported = wait_at_gate(1)
        (base / "go").touch()
        launcher.stdin = None
        output = launcher.communicate(timeout=60)

    def plain(text):
        varying = r"pid \d+|127.0.0.1:\d+|PORT\W+\d+|\b[0-9a-f]{16,32}\b|_[0-9a-f]{8}\b|\b[0-9a-f-]{36}|\btmp\w{8}"
        return re.sub(rf"^\S+Z |{varying}", "", text.replace(str(base), ""))

    lines = [sorted(plain(line) for line in text.splitlines() if "--preload:" not in line) for text in output]
    left = sorted((plain(path.name), path.is_file() and path.read_text()) for path in folder.iterdir())
    return (launcher.returncode, lines, left), float(imported) < killed


@pytest.fixture(scope="module")
def observations(tmp_path_factory):
    """They mostly wait, so several run at once."""
    base = tmp_path_factory.mktemp("corpus")
    with ThreadPoolExecutor(8) as pool:
        return {
            name: [pool.submit(observe, case, base / f"{name}-{kind}", kind == "warm") for kind in ("cold", "warm")]
            for name, case in CORPUS.items()
        }


@pytest.mark.parametrize("name", CORPUS)
def test_a_job_ends_the_same(observations, name):
    (cold, _), (warm, was_ahead) = (each.result() for each in observations[name])
    assert warm == cold
    assert (cold[0], was_ahead) == (CORPUS[name].code, CORPUS[name].is_ahead)
