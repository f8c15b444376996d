"""Becomes the user's own command, with `standby.py` as its `sitecustomize`. See `preload.rs`.

Python skips that module under some options, and the script would then run at once. So this goes first, in
the same interpreter, and starts the command only once it is sure to be held back.

Like the other two files, it runs in the user's Python, from 3.8 on, and needs only the standard library.
"""

import sys

# The user's folder must not shadow the standard library.
sys.path[:] = filter(None, sys.path)

import os

PREFIX = "MUSTERPOINT_PRELOAD_"
SOURCES = {"sitecustomize": os.environ[PREFIX + "STANDBY"], "musterpoint_prologue": os.environ[PREFIX + "PROLOGUE"]}


def check_options(options: "list[bytes]") -> None:
    for option in options:
        # What follows one of these letters is its value.
        letters = option.split(b"W")[0].split(b"X")[0].split(b"m")[0].split(b"c")[0]
        if option.startswith(b"-") and set(letters) & set(b"EIS"):
            raise ValueError(f"Python has the option {os.fsdecode(option)}")


def start_standby(words: "list[bytes]", variables: "dict[bytes, bytes]") -> None:
    import tempfile
    import zipfile

    with tempfile.TemporaryFile() as modules, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        with zipfile.ZipFile(modules, "w") as archive:
            for name, source in SOURCES.items():
                archive.writestr(f"{name}.py", source)
        modules.flush()
        files = [file.fileno() for file in (modules, out, err)]
        for file in files:
            os.set_inheritable(file, True)
        path, users = b"/proc/self/fd/%d" % files[0], variables.get(b"PYTHONPATH")
        # Python would pass over an archive that it cannot read.
        zipfile.ZipFile(os.fsdecode(path)).close()
        own = {name: os.environ[PREFIX + name] for name in ("MODULES", "VARYING", "SOCKET")}
        own["FILES"] = ",".join(map(str, files))
        if users is not None:
            own["PYTHONPATH"] = os.fsdecode(users)
        variables = {**variables, **{os.fsencode(PREFIX + name): os.fsencode(value) for name, value in own.items()}}
        os.execve(sys.executable, words, {**variables, b"PYTHONPATH": path + b":" + users if users else path})


def main() -> None:
    standby = type(sys)("standby")
    exec(SOURCES["sitecustomize"], vars(standby))
    launcher = standby.Launcher(int(os.environ[PREFIX + "SOCKET"]))
    # This is `python [A WRAPPER'S OPTIONS] -S -c CODE` and then the user's words.
    words, count = standby.read_list("cmdline"), len(sys.argv) - 1
    interpreter, users = words[: -count - 3], words[-count:]
    if not launcher.has_released():
        try:
            check_options(interpreter[1:] + users[: int(os.environ[PREFIX + "OPTIONS"]) + 1])
            start_standby(interpreter + users, standby.first_variables())
        except Exception as error:
            launcher.tell(f"nothing is imported ahead: {error}")
    os.execve(sys.executable, interpreter + users, {**standby.first_variables(), **launcher.wait()})


main()
