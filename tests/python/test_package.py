"""What the wheel ships, and the manual's examples."""

import inspect
import os
import shutil
from pathlib import Path

import musterpoint
import musterpoint.asyncio
import pytest
from manual import code_blocks
from programs import finish, run

TOOLS = Path(os.environ["MUSTERPOINT_CACHE"]) / "tools/bin"


def test_importing_is_quick_and_brings_in_nothing_heavy(python):
    script = """
        import subprocess
        assert not {"torch", "asyncio", "pytest", "typing"} & set(sys.modules)
        timed = "import time; t = time.process_time(); import musterpoint; print(time.process_time() - t)"
        print(min(float(subprocess.check_output([sys.executable, "-c", timed])) for _ in range(5)))
    """
    assert float(finish(python(script))) < 0.02


def test_the_command_is_the_program_itself():
    assert Path(shutil.which("musterpoint")).read_bytes()[:4] == b"\x7fELF"
    assert run("musterpoint", "--version") == f"musterpoint {musterpoint.__version__}\n"


def test_the_stubs_match_the_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (Path(musterpoint.__file__).parent / "py.typed").exists()
    run(TOOLS / "python", "-m", "mypy.stubtest", "musterpoint._native")


@pytest.mark.parametrize("name", ["Store", "Group", "Job", "Round", "Lock", "Registration", "Watch"])
def test_both_forms_have_the_same_documented_calls(name):
    def calls(module):
        members = {key: value for key, value in inspect.getmembers(getattr(module, name)) if key[0] != "_"}
        assert all(member.__doc__ for member in members.values())
        return {key: callable(member) and inspect.signature(member) for key, member in members.items()}

    assert calls(musterpoint) == calls(musterpoint.asyncio)


@pytest.mark.parametrize(
    ("page", "heading", "lines"),
    [
        ("../README.md", "Python", ["rank 0 of 2", "rank 1 of 2"]),
        ("python.md", "The store", ["node-3 is the leader"]),
        ("python.md", "Groups", ["b'1234'"]),
        ("python.md", "Jobs", ["has shards [0, 2, 4, 6]", "has shards [1, 3, 5, 7]"]),
        ("python.md", "Discovery and locks", ["serving: [", "migrating with fence"]),
        ("python.md", "asyncio", ["2 have started"]),
    ],
)
def test_the_manuals_examples_run_and_are_well_typed(tmp_path, monkeypatch, page, heading, lines):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(code_blocks(page, heading)[0])
    output = run("musterpoint", "run", "-n", 2, "python", "example.py")
    assert all(line in output for line in lines), output
    run(TOOLS / "mypy", "--strict", "--cache-dir", tmp_path.parent / "mypy", "example.py")


def test_the_manuals_fixture(tmp_path):
    (tmp_path / "test_it.py").write_text(code_blocks("python.md", "pytest")[0])
    assert "1 passed" in run("python", "-m", "pytest", "-p", "no:cacheprovider", tmp_path)
