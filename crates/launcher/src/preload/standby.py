"""Imports installed packages ahead of a round, and holds the script back until that begins.

An import goes on for as long as it does only what is known to be harmless: it may read the installation and
the system, but not the round's variables or the user's files, and may change nothing outside this process. At
anything else it waits for the round, and so does that at the same time as in a cold start.

Until then the process has had no effect, so if anything has changed meanwhile it can still start afresh.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

PREFIX = "MUSTERPOINT_PRELOAD_"
# Python raises one of these audit events just before it reads the script.
SCRIPT_EVENTS = ("cpython.run_file", "cpython.run_module", "cpython.run_command")
HARMLESS_EVENTS = (
    *("array.", "builtins.id", "code.", "compile", "ctypes.", "exec", "function.", "gc.", "glob.", "import"),
    *("marshal.", "object.", "os.listdir", "os.scandir", "os.walk", "pathlib.", "pickle.", "setopencodehook"),
    *("socket.__new__", "socket.gethostname", "sys._", "sys.addaudithook", "sys.monitoring.", "sys.set"),
)
SYSTEM_FILES = (
    *("/dev/null", "/dev/urandom", "/etc/", "/lib/", "/proc/", "/sys/", "/usr/lib/", "/usr/lib64/", "/usr/share/"),
    *(f"{prefix}/lib/" for prefix in (sys.prefix, sys.base_prefix)),
)
# What `ctypes.util.find_library` runs.
LIST_LIBRARIES = ["/sbin/ldconfig", "-p"]
# These go through all variables, and keep only those with their own prefix. PyTorch imports the first.
PREFIX_SCANS = ("/tqdm/utils.py", "/fsspec/config.py")
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def read_list(name: str) -> list[bytes]:
    with open(f"/proc/self/{name}", "rb") as file:
        return file.read().split(b"\0")[:-1]


def parse(variables: list[bytes]) -> dict[bytes, bytes]:
    return {name: value for name, _, value in (variable.partition(b"=") for variable in variables) if name}


def first_variables() -> dict[bytes, bytes]:
    """The environment that a cold start has, before Python adds to it."""
    variables, prefix = parse(read_list("environ")), PREFIX.encode()
    if prefix + b"FILES" in variables:
        del variables[b"PYTHONPATH"]
    if prefix + b"PYTHONPATH" in variables:
        variables[b"PYTHONPATH"] = variables[prefix + b"PYTHONPATH"]
    return {name: value for name, value in sorted(variables.items()) if not name.startswith(prefix)}


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path or path.startswith(os.path.dirname(os.__file__) + "/")


def reader_of_variable() -> str:
    """The file of the code behind `os.environ` and its methods."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return frame.f_code.co_filename


class Launcher:
    """The other end of the socket."""

    def __init__(self, socket: int) -> None:
        self.socket, self.received = socket, b""

    def has_released(self) -> bool:
        os.set_blocking(self.socket, False)
        try:
            self.received += os.read(self.socket, 4096)
        except BlockingIOError:
            return bool(self.received)
        finally:
            os.set_blocking(self.socket, True)
        return True

    def tell(self, note: str) -> None:
        if not self.has_released():
            try:
                os.write(self.socket, note.replace("\n", " ").encode(errors="replace")[:2000] + b"\n")
            except BrokenPipeError:
                # The round has just begun.
                pass

    def wait(self) -> dict[bytes, bytes]:
        """Gives the round's variables."""
        while not self.received.endswith(b"\0\0"):
            self.received += os.read(self.socket, 4096) or os._exit(1)
        os.close(self.socket)
        return parse(self.received.split(b"\0"))


class HeldOutput:
    """Keeps what is written to descriptor `number` in `file`, since this process may never be used."""

    def __init__(self, number: int, file: int) -> None:
        self.file, self.real = file, os.dup(number)
        os.set_inheritable(file, False)
        os.dup2(file, number)

    def discard(self) -> None:
        os.ftruncate(self.file, 0)
        os.lseek(self.file, 0, os.SEEK_SET)

    def restore(self) -> None:
        held = os.fstat(self.file)
        # A module may have a copy of the descriptor.
        for name in os.listdir("/proc/self/fd"):
            path, number = f"/proc/self/fd/{name}", int(name)
            if number != self.file and os.path.exists(path) and os.path.samestat(os.fstat(number), held):
                os.dup2(self.real, number, os.get_inheritable(number))
        text = os.pread(self.file, held.st_size, 0)
        while text:
            text = text[os.write(self.real, text) :]
        os.close(self.real)
        os.close(self.file)


class GuardedVariables:
    """Stands in for the dictionary behind `os.environ`."""

    def __init__(self, variables: dict[bytes, bytes], standby: Standby) -> None:
        self.variables, self.standby = variables, standby

    def __getitem__(self, name: bytes) -> bytes:
        if name in self.standby.varying and not reader_of_variable().endswith(PREFIX_SCANS):
            self.standby.interrupt(f"reads {name.decode()}")
        return self.variables[name]

    def __setitem__(self, name: bytes, value: bytes) -> None:
        self.variables[name] = value

    def __delitem__(self, name: bytes) -> None:
        del self.variables[name]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)

    def __getattr__(self, name: str) -> object:
        self.standby.interrupt("reads the whole environment")
        return getattr(self.variables, name)


class Standby:
    def __init__(self) -> None:
        self.modules = os.environ[PREFIX + "MODULES"].split(",")
        self.varying = os.environb[PREFIX.encode() + b"VARYING"].split(b",")
        self.launcher = Launcher(int(os.environ[PREFIX + "SOCKET"]))
        archive, *files = map(int, os.environ[PREFIX + "FILES"].split(","))
        self.outputs = [HeldOutput(number, file) for number, file in enumerate(files, 1)]
        os.set_inheritable(self.launcher.socket, False)
        self.prologue = __import__("musterpoint_prologue").Prologue(is_installed)
        self.cold_start = read_list("cmdline"), first_variables()
        self.remove_traces(archive)

        self.variables: dict[bytes, bytes] = vars(os.environ)["_data"]
        self.use_variables(GuardedVariables(self.variables, self))
        self.is_guarding, self.is_stale = True, False
        self.importing = "Python's start"
        self.existence: dict[str, bool] = {}
        self.cuda_init: Any = None

    def remove_traces(self, archive: int) -> None:
        path = f"/proc/self/fd/{archive}"
        sys.path.remove(path)
        del sys.path_importer_cache[path], sys.modules["musterpoint_prologue"]
        os.close(archive)
        if PREFIX + "PYTHONPATH" in os.environ:
            os.environ["PYTHONPATH"] = os.environ[PREFIX + "PYTHONPATH"]
        else:
            del os.environ["PYTHONPATH"]
        for name in [name for name in os.environ if name.startswith(PREFIX)]:
            del os.environ[name]

    def use_variables(self, variables: object) -> None:
        vars(os.environ)["_data"] = vars(os.environb)["_data"] = variables

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python cannot remove this hook, so it does as little as it can once the round has begun."""
        if not self.is_guarding:
            return
        if event in SCRIPT_EVENTS:
            self.import_ahead(event.rpartition("_")[2], os.fsdecode(arguments[0]))
        elif event == "import":
            self.guard_cuda()
            if self.launcher.has_released():
                self.wait_for_round()
        elif not self.is_harmless(event, arguments):
            subject = [argument for argument in arguments if isinstance(argument, (str, bytes))][:1]
            self.interrupt(" ".join(["calls", event, *map(os.fsdecode, subject)]))

    def is_harmless(self, event: str, arguments: tuple[Any, ...]) -> bool:
        if event in ("os.putenv", "os.unsetenv"):
            return os.fsencode(arguments[0]) not in self.varying
        if event in ("subprocess.Popen", "os.posix_spawn", "_posixsubprocess.fork_exec"):
            return bool(arguments[1] == LIST_LIBRARIES)
        if event not in ("open", "os.mkdir", "os.remove", "os.rename"):
            return event.startswith(HARMLESS_EVENTS)
        if isinstance(arguments[0], int):
            return arguments[0] > 0
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if event == "open" and not arguments[2] & WRITING:
            # Python looks whether the script is an archive, and a change to that is noticed.
            is_known = is_installed(path) or path.startswith(SYSTEM_FILES) or path == os.path.abspath(sys.argv[0])
            return is_known or self.rely_on(path, exists=False)
        # `tempfile` finds its folder by making a file there, and removing it.
        if sys._getframe(2).f_code.co_name == "_get_default_tempdir":
            return True
        is_cache = is_installed(path) and "/__pycache__" in path
        return is_cache or path == os.devnull or (event == "os.mkdir" and self.rely_on(path, exists=True))

    def rely_on(self, path: str, exists: bool) -> bool:
        """Whether that is so now. If it is not so when the round begins, the process starts afresh."""
        return os.path.exists(path) == exists and self.existence.setdefault(path, exists) == exists

    def guard_cuda(self) -> None:
        """A CUDA context would take memory from the round that is running. It raises no audit event."""
        native = getattr(sys.modules.get("torch._C"), "__dict__", {})
        if not self.cuda_init and "_cuda_init" in native:
            self.cuda_init = native["_cuda_init"]
            native["_cuda_init"] = self.init_cuda

    def init_cuda(self) -> None:
        self.interrupt("initialises CUDA")
        self.cuda_init()

    def import_ahead(self, kind: str, target: str) -> None:
        try:
            for words, step in self.plan(kind, target):
                self.importing = words
                if self.is_guarding:
                    step()
            self.is_stale = self.prologue.are_variables_overwritten()
            why = self.prologue.obstacle
        except BaseException as error:
            if not self.is_guarding:
                # The script meets the same error by itself.
                return
            self.is_stale, why = True, f"{self.importing} fails with {type(error).__name__}"
        missing = ", ".join(module for module in self.modules if module not in sys.modules)
        self.wait_for_round(missing and f"{missing} is not imported ahead, since {why}")

    def plan(self, kind: str, target: str) -> list[tuple[str, Callable[[], None]]]:
        self.is_guarding, self.importing = False, "reading the script"
        try:
            return list(self.prologue.plan(kind, target))
        finally:
            # Python will give the same warnings when it reads those files.
            sys.stderr.flush()
            self.outputs[1].discard()
            self.is_guarding = True

    def interrupt(self, action: str) -> None:
        self.wait_for_round(f"{self.importing} {action}, so the rest of it waits for the round")

    def wait_for_round(self, note: str = "") -> None:
        if not self.is_guarding:
            return
        self.is_guarding = False
        try:
            if note:
                self.launcher.tell(note)
            self.begin_round(self.launcher.wait())
        except BaseException:
            # The importing module could catch it, and go on with no round.
            os._exit(1)

    def begin_round(self, variables: dict[bytes, bytes]) -> None:
        has_moved = any(os.path.exists(path) != exists for path, exists in self.existence.items())
        is_stale = self.is_stale or has_moved or self.prologue.has_changed()
        for output in self.outputs:
            if is_stale:
                output.discard()
            output.restore()
        if is_stale:
            os.execve(sys.executable, self.cold_start[0], {**self.cold_start[1], **variables})
        self.use_variables(self.variables)
        os.environb.update(variables)
        if self.cuda_init:
            vars(sys.modules["torch._C"])["_cuda_init"] = self.cuda_init


if __name__ == "sitecustomize":
    try:
        sys.addaudithook(Standby().audit)
    except BaseException:
        # Python would print it, and run the script.
        os._exit(1)
    # The user's own, if there is one. Python expects the error if there is none.
    del sys.modules[__name__]
    __import__(__name__)
