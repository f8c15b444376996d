"""Imports modules once, and then forks a worker whenever the launcher asks. See `preload.rs`.

It runs in the user's interpreter, from Python 3.8 on, and so needs only the standard library.
"""

from __future__ import annotations

import sys

# The user's folder must not shadow these.
HAS_SCRIPT_PATH = sys.path[:1] == [""]
del sys.path[:HAS_SCRIPT_PATH]

import array
import ctypes
import gc
import importlib.machinery
import io
import os
import pkgutil
import runpy
import signal
import socket
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from types import TracebackType

PR_SET_PDEATHSIG, PR_SET_PTRACER = 1, 0x59616D61
OMP_PAUSE_SOFT = 1
LAUNCHER = os.getppid()
libc = ctypes.CDLL(None)


def take_arguments(words: list[str]) -> None:
    """Sets what Python sets for `SCRIPT …`, `-m MODULE …` or `-c CODE …`."""
    first = words[0]
    sys.argv[:] = [first, *words[2:]] if first in ("-m", "-c") else words
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = INTERPRETER + words


def first_path(first: str) -> list[str]:
    if first not in ("-m", "-c") and pkgutil.get_importer(first):
        return [os.path.join(os.getcwd(), first)]
    folder = {"-m": os.getcwd(), "-c": ""}.get(first, os.path.dirname(os.path.realpath(first)))
    return [folder] if HAS_SCRIPT_PATH else []


def import_all(modules: list[str], varying: list[str]) -> str | None:
    """Says why, if a worker that is forked from here could tell."""
    kind, reads = type(os.environ), []
    look_up = kind.__getitem__

    def noting(self: os._Environ[str], name: str) -> str:
        if name in varying:
            reads.append(f"importing {module} has read {name}, which differs between workers or rounds")
        return look_up(self, name)

    kind.__getitem__ = noting  # type: ignore[method-assign]
    for module in modules:
        __import__(module)
    torch = sys.modules.get("torch")
    # A first optimizer would import it. An installation where that fails can still train.
    if torch:
        with suppress(Exception):
            __import__(module := "torch._dynamo")
    kind.__getitem__ = look_up  # type: ignore[method-assign]

    devices = open_files().values()
    if (torch and torch.cuda.is_initialized()) or any(path.startswith(("/dev/nvidia", "/dev/kfd")) for path in devices):
        return "a preloaded module has initialised CUDA, which a forked process cannot use"
    if threading.active_count() > 1:
        return f"a preloaded module has started the thread {threading.enumerate()[1].name!r}, which a fork would lose"
    return reads[0] if reads else None


def prepare_for_forks() -> None:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        libraries = {line.split(maxsplit=5)[-1].strip() for line in maps if "/libgomp" in line}
    # After a parallel operation here, a child would wait for ever for GNU OpenMP's threads.
    for library in libraries:
        with suppress(OSError, AttributeError):
            ctypes.CDLL(library).omp_pause_resource_all(OMP_PAUSE_SOFT)
    # A collection in a child would write to every object, and so copy it.
    gc.freeze()


def open_files() -> dict[int, str]:
    return {int(number): os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")}


def answer(status: str) -> None:
    """Follows whatever the imports have printed, which no child is to repeat."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    libc.fflush(None)
    for number in (1, 2):
        os.write(number, b"\0musterpoint " + status.encode(errors="replace") + b"\0")


def serve(control: socket.socket) -> tuple[bytes, list[int]]:
    """Returns only in a new worker, with its request."""
    while True:
        descriptors = array.array("i")
        flag, rights, _, _ = control.recvmsg(1, socket.CMSG_LEN(4 * descriptors.itemsize))
        if not flag:
            os._exit(0)
        descriptors.frombytes(rights[0][2])
        # Its parent exits at once, so that the launcher adopts it, and can wait for it as for any other.
        child = os.fork()
        if not child:
            if os.fork():
                os._exit(0)
            return flag, list(descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ChildProcessError):
            os.waitpid(child, 0)


def become_worker(flag: bytes, descriptors: list[int]) -> list[str]:
    """Does what `spawn.rs` does for other workers. Returns the arguments."""
    with socket.socket(fileno=descriptors.pop()) as channel:
        # A module may have set a default timeout.
        channel.setblocking(True)
        while os.getppid() != LAUNCHER:
            os.kill(LAUNCHER, 0)
            time.sleep(0.0002)
        libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        libc.prctl(PR_SET_PTRACER, ctypes.c_ulong(LAUNCHER), 0, 0, 0)
        os.setsid() if flag == b"s" else os.setpgid(0, 0)
        channel.sendall(os.getpid().to_bytes(4, "big"))
        with channel.makefile("rb") as reader:
            length = int.from_bytes(reader.read(4), "big")
            # The last byte comes once the launcher has this process in its books.
            request = reader.read(length + 1)
        if len(request) <= length:
            os._exit(1)
    fields = iter(request[:-2].split(b"\0"))
    for variable in iter(fields.__next__, b""):
        name, _, value = variable.partition(b"=")
        os.environb[name] = value
    take_streams(descriptors)
    return [os.fsdecode(word) for word in fields]


def take_streams(descriptors: Iterable[int]) -> None:
    files = open_files()
    for number, descriptor in enumerate(descriptors):
        # A module may have its own descriptor of an output, as from opening /dev/stderr.
        for alias in [n for n, path in files.items() if path == files[number]] if number else [0]:
            os.dup2(descriptor, alias, os.get_inheritable(alias))
        os.close(descriptor)
    # The output's objects stay, since loggers have them. That of the input remembers what it was.
    raw = io.FileIO(0, closefd=False)
    raw.name = "<stdin>"
    is_buffered = not getattr(sys.__stdout__, "write_through", False)
    by_line = is_buffered and raw.isatty()
    stdin = io.TextIOWrapper(
        io.BufferedReader(raw), sys.stdin.encoding, sys.stdin.errors, "\n", by_line, not is_buffered
    )
    vars(stdin)["mode"] = "r"
    vars(sys).update(stdin=stdin, __stdin__=stdin)
    if isinstance(sys.__stdout__, io.TextIOWrapper) and os.isatty(1) and is_buffered:
        sys.__stdout__.reconfigure(line_buffering=True)


def reseed() -> None:
    """`random` does this by itself."""
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def run(words: list[str]) -> None:
    first, main = words[0], vars(sys.modules["__main__"])
    if first == "-c":
        exec(compile(words[1], "<string>", "exec", dont_inherit=True), main)
    elif first == "-m" or pkgutil.get_importer(first):
        # What the interpreter itself calls.
        vars(runpy)["_run_module_as_main"](words[1] if first == "-m" else "__main__", first == "-m")
    else:
        path = os.path.join(os.getcwd(), first) if sys.version_info[1] >= 9 else first
        loaders = importlib.machinery
        loader = (loaders.SourcelessFileLoader if path.endswith(".pyc") else loaders.SourceFileLoader)("__main__", path)
        try:
            source = loader.get_data(path)
        except OSError as error:
            print(
                f"{sys.executable}: can't open file {path!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr
            )
            sys.exit(2)
        main.update(__file__=path, __cached__=None, __loader__=loader)
        code = loader.get_code("__main__") if path.endswith(".pyc") else None
        exec(code or compile(source, path, "exec", dont_inherit=True), main)


def users_part(frames: TracebackType | None) -> TracebackType | None:
    """Without the frames of this file, and of the line that has started it."""
    rest = frames
    while frames:
        if frames.tb_frame.f_globals is globals():
            rest = frames.tb_next
        frames = frames.tb_next
    return rest


def hide_own_frames() -> None:
    hook = sys.excepthook

    def without(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(users_part(frames)), error.__traceback__)

    sys.excepthook = without


def start_worker() -> list[str]:
    """Returns only in a new worker, with its arguments."""
    control = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    modules, varying = (os.environ.pop(f"MUSTERPOINT_PRELOAD_{name}").split(",") for name in ("MODULES", "VARYING"))
    sys.path[:0] = first_path(sys.argv[1])
    take_arguments(sys.argv[1:])
    try:
        obstacle = import_all(modules, varying)
    except BaseException as error:
        traceback.print_exception(type(error), error, users_part(error.__traceback__))
        answer("failed")
        os._exit(1)
    prepare_for_forks()
    # A scheduler signals every process of a job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    answer(obstacle or "ready")
    try:
        with control:
            request = serve(control)
        words = become_worker(*request)
        take_arguments(words)
        reseed()
    except BaseException:
        # The preloaded modules' exit handlers are for workers.
        with suppress(OSError):
            traceback.print_exc()
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return words


INTERPRETER: list[str] = getattr(sys, "orig_argv", [])[: -len(sys.argv) - 1]
try:
    run(start_worker())
except BaseException:
    hide_own_frames()
    raise
