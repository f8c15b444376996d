"""The manual's recipes, run as written on hosts that have the names which it uses."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from manual import code_blocks
from programs import finish, finish_all, port_of, run, running

OPEN_MPI = (
    "export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"
    " OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_plm_rsh_agent="
)
SUMS = ["rank 0 of 2 has sum 3", "rank 1 of 2 has sum 3"]


@pytest.fixture
def start(cluster):
    return cluster.start


@pytest.fixture(params=["2.5", "2.16"])
def version(request, monkeypatch):
    """Puts that PyTorch's `python` and `torchrun` first on the path."""
    is_ours = request.param == "2.16"
    prefix = Path(sys.prefix) if is_ours else Path(os.environ["MUSTERPOINT_CACHE"], f"torch-{request.param}")
    assert (prefix / "bin" / "torchrun").exists()
    monkeypatch.setenv("PATH", f"{prefix / 'bin'}:{os.environ['PATH']}")
    return request.param


@pytest.fixture
def run_job(start, tmp_path):
    """Gives a function that runs a section's recipe on two hosts, and returns the job's lines."""

    def run_job(heading, names, job="all_reduce.py"):
        shutil.copy(Path(__file__).with_name(job), tmp_path / "job.py")
        [serve], [recipe] = code_blocks("pytorch.md", "The store alone"), code_blocks("pytorch.md", heading)
        assert port_of(start("leader", serve)) == 29500
        nodes = [
            start(name, re.sub(r"(\bRANK|--node-rank)=0", rf"\1={rank}", recipe)) for rank, name in enumerate(names)
        ]
        return sorted(line for line in "".join(finish_all(nodes)).splitlines() if not line.startswith("[Gloo]"))

    return run_job


def test_pytorch_without_torchrun(version, run_job):
    assert run_job("Without torchrun", ["leader", "node-a"]) == SUMS


def test_torchrun_with_static_ranks(version, run_job):
    names = ["node-a", "leader"] if version == "2.5" else ["leader", "node-a"]
    assert run_job("torchrun with static ranks", names) == SUMS


def test_torchrun_with_c10d_restarts_on_a_fresh_store(version, run_job):
    lines = run_job("torchrun with c10d", ["node-a", "node-b"], job="restarting_job.py")
    assert lines == ["restarted with 2 arrivals in the store"] * 2


def test_pytorch_on_one_machine(version, start):
    [session] = code_blocks("pytorch.md", "With our launcher")
    command, *expected = session.removeprefix("$ ").splitlines()
    output = finish(start("leader", f"cd {Path(__file__).parents[2]}\n{command}"))
    assert sorted(line for line in output.splitlines() if "[Gloo]" not in line) == expected


@pytest.mark.parametrize(
    ("heading", "site_settings"),
    [
        ("Open MPI", OPEN_MPI),
        # Debian gives the plain name to Open MPI when both are installed.
        ("MPICH and Intel MPI", 'mpiexec() { mpiexec.mpich "$@"; }'),
    ],
    ids=["open-mpi", "mpich"],
)
def test_mpi(start, heading, site_settings):
    [recipe] = code_blocks("deployment.md", heading)
    output = finish(start("leader", f"{site_settings}\n{recipe}"))
    joined = [json.loads(line) for line in output.splitlines() if not line.startswith("listening on ")]
    assert sorted((member["rank"], member["size"]) for member in joined) == [(rank, 80) for rank in range(80)]


def test_a_job_under_mpirun_gets_its_grace(start, tmp_path):
    [recipe] = code_blocks("deployment.md", "A job under mpirun")
    (tmp_path / "train.py").write_text("""
import os, signal, time
def save(*_):
    time.sleep(2); open(f"saved-{os.environ['RANK']}", "w"); exit()
signal.signal(signal.SIGTERM, save); open(f"up-{os.environ['RANK']}", "w"); time.sleep(99)
""")
    # Only the wait is shorter than in the manual.
    job = recipe.strip().replace("timeout 35", "timeout 4")
    signal = "until [ $(ls | grep -c ^up-) = 16 ]; do sleep 0.1; done; kill $!; wait $! || true"
    finish(start("leader", f"{OPEN_MPI}\n{job} &\n{signal}"))
    assert len(list(tmp_path.glob("saved-*"))) == 16


def test_jax(start, tmp_path):
    [script] = code_blocks("pytorch.md", "JAX, and MPI programs")
    (tmp_path / "job.py").write_text(script)
    line = "JAX_PLATFORMS=cpu musterpoint run -n 1 --nodes 2 --store node-a:29400 python job.py"
    for rank, output in enumerate(finish_all([start(host, line) for host in ("node-a", "node-b")])):
        assert f"[{rank}] process {rank} of 2\n" in output


def test_systemd(start):
    socket, service = code_blocks("deployment.md", "systemd")
    port = re.search(r"ListenStream=(.*)", socket)[1]
    command = re.search(r"ExecStart=/usr/local/bin/(.*)", service)[1]
    # The service's user has no home, and its environment file has the clients' token.
    settings = "--setenv XDG_CONFIG_HOME=/dev/null --setenv MUSTERPOINT_TOKEN=$(musterpoint token)"
    start("leader", f"systemd-socket-activate {settings} --listen {port} {command}")
    for count, name in enumerate(["leader", "node-a"], 1):
        waiting = start(name, f"musterpoint kv add {count} {count} --store leader:{port}")
        assert finish(waiting) == f"{count}\n"


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        ("seq -f '%g, 0' 0 7", None),
        ("seq -f '%g, [N/A]' 0 7", None),
        ("seq -f '%g, 0' 0 6; echo '7, 2'", "GPU 7 has 2 uncorrected ECC errors"),
        ("seq -f '%g, 0' 0 6", "7 of 8 GPUs are there"),
        ("echo 'GPU is lost.'; exit 15", "GPU is lost."),
    ],
)
def test_the_health_check_for_gpus(tmp_path, answer, complaint):
    [check] = code_blocks("unattended.md", "Health checks")
    for name, script in {"check-gpus": check, "nvidia-smi": f"#!/bin/sh\n{answer}"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    line = ["musterpoint", "run", "-n", 1, "--health-check", "check-gpus", "true"]
    with running(*line, PATH=f"{tmp_path}:{os.environ['PATH']}") as launcher:
        said = launcher.stderr.readline()
        assert f"exited with code 1: {complaint};" in said if complaint else launcher.wait() == 0


def test_the_alert_rules_and_the_metrics_that_they_use(tmp_path):
    [rules] = code_blocks("operating.md", "Metrics and alerts")
    (tmp_path / "rules.yml").write_text(rules)
    assert "6 rules found" in run("promtool", "check", "rules", "--lint-fatal", tmp_path / "rules.yml")
    scrape = "test $MUSTERPOINT_ROUND = 1 && curl -s 127.0.0.1:9090/metrics"
    line = [
        "musterpoint",
        "torchrun",
        "--restarts",
        1,
        "--metrics",
        "127.0.0.1:9090",
        "--job",
        'a "b" \\',
        "--master-port",
        0,
    ]
    metrics = run(*line, "--no-python", "sh", "-c", scrape)
    assert set(re.findall(r"musterpoint_\w+", rules)) <= set(re.findall(r"musterpoint_\w+", metrics))
    assert r'musterpoint_job_restarts_total{job_name="a \"b\" \\",cause="rank"} 1' in metrics
