"""`musterpoint torchrun` beside the real one, on the same command lines."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from programs import finish, finish_all, line_with, run, running

HERE = Path(__file__).parent
LAUNCHERS = {"theirs": ["torchrun"], "ours": ["musterpoint", "torchrun"]}
STATIC = "--nnodes=2 --master-addr 127.0.0.1 --master-port 29517 --rdzv-id job"
C10D = (
    "--nnodes 2:2 --nproc-per-node 2 --rdzv_backend=c10d --rdzv_endpoint=localhost --rdzv_id=7 --local-addr=127.0.0.1"
)
LOGS = "--nproc-per-node 3 --log-dir logs"


def outcome(launcher, lines, variables, folder):
    """What the workers were given, what they printed, and the files that were made."""
    seen = folder / "seen"
    seen.mkdir()
    with ExitStack() as cleanup:
        commands = [[*LAUNCHERS[launcher], *shlex.split(line)] for line in lines]
        nodes = [cleanup.enter_context(running(*command, SEEN=seen, **variables)) for command in commands]
        outputs = [node.communicate(timeout=120) for node in nodes]
        assert [node.returncode for node in nodes] == [0] * len(nodes), outputs

    def plain(text):
        text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "UUID", str(text))
        return re.sub(r"(UUID|job|7|none|torchelastic)_\w{8}\b", r"\1_RANDOM", text)

    workers = {path.name: json.loads(plain(path.read_text())) for path in seen.iterdir()}
    for given in workers.values():
        given["variables"] = comparable(given["variables"], lines)
    printed = [
        sorted(line for output in outputs for line in output[fd].splitlines() if "worker " in line and " on <" in line)
        for fd in (0, 1)
    ]
    files = {plain(path.relative_to(folder)): sorted(path.read_text().splitlines()) for path in folder.rglob("*.log")}
    for made in folder.iterdir():
        shutil.rmtree(made)
    return workers, printed, files


def comparable(variables, lines):
    """Leaves out what is inherited, and the differences that the manual lists."""
    skipped = [name for name in variables if name.startswith("MUSTERPOINT_")]
    if not any("--master_port" in line or "--master-port" in line for line in lines):
        skipped += ["MASTER_PORT"]
    if not any("addr" in line for line in lines):
        skipped += ["MASTER_ADDR"]
    if error_file := variables["TORCHELASTIC_ERROR_FILE"]:
        variables["TORCHELASTIC_ERROR_FILE"] = os.path.abspath(error_file)
    # Importing PyTorch sets some of its own in torchrun's process.
    skipped += ["TORCHINDUCTOR_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"]
    return {name: value for name, value in variables.items() if name not in skipped and os.getenv(name) != value}


@pytest.mark.parametrize(
    ("lines", "variables"),
    [
        (
            [
                "--nproc_per_node=2 SCRIPT -- --lr 0.1 -- 'two words'"
                " '${local_rank}x' '$$local_rank' '$HOME' --nnodes -m"
            ],
            {},
        ),
        (["--standalone --nproc-per cpu --role trainer --max-restarts 3 -m show_worker a"], {"OMP_NUM_THREADS": 5}),
        (["--nproc-per-node auto --master_addr localhost --master_port 29517 --no-python python SCRIPT"], {}),
        (
            ["--virtual-local-rank --signals-to-handle SIGTERM,SIGUSR1 --log-dir /dev/null SCRIPT"],
            {"CUDA_VISIBLE_DEVICES": "4,5", "PET_NPROC_PER_NODE": 2},
        ),
        (
            ["show_worker"],
            {"PET_MODULE": 1, "PET_STANDALONE": 1, "PET_MAX_RESTARTS": 2, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 0},
        ),
        ([f"{STATIC} --node-rank 1 --nproc-per-node 2 SCRIPT", f"{STATIC} --node_rank 0 --role lead SCRIPT"], {}),
        ([f"{C10D} --rdzv-conf join_timeout=60,read_timeout=90,rdzv_backend=c10d SCRIPT"] * 2, {}),
        (
            [f"{LOGS} -r 1:1 -t 0:3,2:2 --duplicate-stdout-filters worker,x --duplicate-stderr-filters 'r 2' SCRIPT"],
            {},
        ),
        (
            [f"{LOGS} --tee 1 --local-ranks-filter 0,2 --log-line-prefix-template '<$rank ${{role_name}} $x>' SCRIPT"],
            {},
        ),
    ],
    ids=["plain", "module", "port", "devices", "variables", "static", "c10d", "redirects", "filter"],
)
def test_the_same_lines_give_the_same_workers_and_logs(lines, variables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    lines = [line.replace("SCRIPT", str(HERE / "show_worker.py")) for line in lines]
    variables = variables | {"PYTHONPATH": HERE, "TMPDIR": tmp_path}
    theirs, ours = (outcome(launcher, lines, variables, tmp_path) for launcher in LAUNCHERS)
    assert theirs[0], "no worker has run"
    for our_part, their_part in zip(ours, theirs, strict=True):
        assert our_part == their_part


def test_every_flag_of_torchrun_is_known_and_in_the_manual():
    with running(sys.executable, "-m", "torch.distributed.run", "--help") as torchrun:
        flags = set(re.findall(r"^  (?:-\w[^-]*)?(--[a-z-]+)", torchrun.communicate()[0], re.MULTILINE))
    assert len(flags) > 25
    manual = (HERE.parents[1] / "docs" / "torchrun.md").read_text()
    for flag in flags - {"--help"}:
        assert f"`{flag}`" in manual
        with running("musterpoint", "torchrun", flag.replace("-", "_").replace("__", "--")) as ours:
            assert "unexpected argument" not in ours.communicate()[1]


def test_both_say_so_when_there_is_no_gpu():
    for launcher in LAUNCHERS.values():
        with running(*launcher, "--nproc-per-node", "gpu", "job.py", CUDA_VISIBLE_DEVICES="") as process:
            assert re.search("Cuda is not available|finds no such device", process.communicate()[1])
            assert process.returncode == 1


both = pytest.mark.parametrize("launcher", [" ".join(words) for words in LAUNCHERS.values()], ids=list(LAUNCHERS))
SHOW_PLACE = "--no-python sh -c 'echo $(hostname) is $RANK of $WORLD_SIZE at $MASTER_ADDR:$MASTER_PORT'"


@both
def test_static_needs_only_the_masters_port_and_node_0_may_call_itself_localhost(cluster, launcher):
    (cluster.folder / "job.py").write_text("""
import os, sys, torch.distributed as dist
store, rank, size = next(dist.rendezvous("tcp://node-a:6000", int(os.environ["RANK"]), 2))
store.set(f"rank {rank}", "here")
store.wait(["rank 0", "rank 1"])
print(rank, os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
""")
    cluster.hosts["node-a"].drop("iifname eth0 tcp dport != 6000", ("input",))
    nodes = [
        cluster.start(
            host, f"{launcher} --nnodes 2 --node-rank {rank} --master-addr {master} --master-port 6000 job.py"
        )
        for rank, (host, master) in enumerate([("node-a", "localhost"), ("node-b", "node-a")])
    ]
    assert finish_all(nodes) == ["0 localhost 6000\n", "1 node-a 6000\n"]


def test_the_store_on_the_masters_port_is_empty_in_each_round():
    script = (
        "echo $MASTER_PORT $(musterpoint kv add $RANK); musterpoint join all >/dev/null; test $MUSTERPOINT_ROUND = 2"
    )
    line = f"musterpoint torchrun {STATIC} --max-restarts 2 --no-python --node-rank".split()
    with running(*line, 0, "sh", "-c", script) as first, running(*line, 1, "sh", "-c", script) as second:
        assert finish_all([first, second]) == ["29517 1\n" * 3] * 2


@both
def test_c10d_ranks_follow_the_hosts_and_the_first_round_waits_for_a_late_one(cluster, launcher):
    def start(host, master="node-a"):
        return cluster.start(host, f"{launcher} --nnodes 1:3 --rdzv-backend c10d --rdzv-endpoint {master} {SHOW_PLACE}")

    nodes = [start("node-c"), start("node-a", "localhost")]
    finish(cluster.start("leader", "musterpoint probe node-a:29400 --timeout 60s; sleep 4"))
    nodes.append(start("node-b"))
    places = sorted(output.split(" at ")[0] for output in finish_all(nodes))
    assert places == ["node-a is 0 of 3", "node-b is 1 of 3", "node-c is 2 of 3"]


@both
def test_workers_get_an_address_that_works_though_the_masters_name_has_another_there(cluster, launcher):
    cluster.hosts["node-a"].run("ip address add 10.77.0.1/32 dev lo")
    names = cluster.folder / "node-a"
    names.write_text(names.read_text().replace(cluster.hosts["node-a"].ipv4, "10.77.0.1"))
    worker = "--no-python bash -c ': >/dev/tcp/$MASTER_ADDR/$MASTER_PORT && echo connected'"
    line = f"{launcher} --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node-a --rdzv-conf join_timeout=30 {worker}"
    assert finish_all([cluster.start(host, line) for host in ("node-a", "node-b")]) == ["connected\n"] * 2


@pytest.mark.parametrize(
    "flags", ["--master-addr node-a --master-port 23456", "--rdzv-backend c10d --rdzv-endpoint node-a"]
)
def test_one_node_runs_though_its_own_name_does_not_resolve_yet(cluster, flags):
    (cluster.folder / "node-a").write_text("127.0.0.1 localhost\n")
    assert finish(cluster.start("node-a", f"musterpoint torchrun {flags} --no-python musterpoint kv add n")) == "1\n"


def test_torchrun_runs_one_node_only_once_its_name_resolves(cluster):
    names = cluster.folder / "node-a"
    resolving = names.read_text()
    names.write_text("127.0.0.1 localhost\n")
    node = cluster.start("node-a", "torchrun --master-addr node-a --master-port 23456 --no-python echo ran 2>&1")
    line_with(node, "cannot be retrieved")
    names.write_text(resolving)
    assert finish(node).endswith("ran\n")


@both
def test_what_a_worker_leaves_running_finishes(launcher, tmp_path):
    script = f"(sleep 4; touch {tmp_path}/uploaded) &"
    # The output ends only with the uploader.
    run(*launcher.split(), "--no-python", "sh", "-c", script)
    assert (tmp_path / "uploaded").exists()


@both
def test_a_hang_up_under_nohup_ends_only_torchruns_job(launcher):
    with running("nohup", *launcher.split(), "--no-python", "sh", "-c", "echo up; read line; echo on") as job:
        line_with(job, "up")
        job.send_signal(signal.SIGHUP)
        if launcher == "torchrun":
            assert job.wait(30) == 1
        else:
            assert job.communicate("\n")[0] == "on\n" and job.returncode == 0


@both
def test_no_python_need_be_on_the_path_but_python3(launcher, tmp_path):
    (tmp_path / "python3").symlink_to(os.path.realpath(sys.executable))
    (tmp_path / "job.py").write_text("print('ran')")
    program, *words = launcher.split()
    assert run(shutil.which(program), *words, tmp_path / "job.py", PATH=tmp_path) == "ran\n"


@both
def test_pytorch_counts_a_plug_ins_kind_of_device(launcher, tmp_path):
    # PyTorch loads it as it does torch_npu, by its entry point.
    (tmp_path / "npu-1.dist-info").mkdir()
    (tmp_path / "npu-1.dist-info/METADATA").write_text("Name: npu\nVersion: 1\n")
    (tmp_path / "npu-1.dist-info/entry_points.txt").write_text("[torch.backends]\nnpu = npu:load\n")
    (tmp_path / "npu.py").write_text("""
import sys, torch
is_available, device_count = lambda: True, lambda: 3
def load():
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", sys.modules[__name__])
""")
    line = [*launcher.split(), "--nproc-per-node", "npu", "--no-python", "printenv", "WORLD_SIZE"]
    assert run(*line, PYTHONPATH=tmp_path).split() == ["3"] * 3


@both
def test_only_ours_names_the_other_job_when_the_ids_differ(launcher, port):
    flags = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1 --no-python"

    def node(name, timeout):
        return running(*f"{launcher} {flags} --rdzv-id {name} --rdzv-conf join_timeout={timeout} true".split())

    with node("nightly", 60):
        run("musterpoint", "probe", f"127.0.0.1:{port}", "--timeout", "60s")
        with node("nighty", 1) as second:
            assert ("nightly" in finish(second, 1)) == (launcher != "torchrun")


def test_every_flag_of_run_works(port):
    def flags_of(command):
        return set(re.findall(r"(?<![\w-])--[a-z-]+", run("musterpoint", command, "--help").split("Example")[0]))

    assert flags_of("run") <= flags_of("torchrun")
    flags = f"-n 2 --nodes 1:2 --job a --store 127.0.0.1:{port} --no-host --settle 0 --restarts 1 --allow 127.0.0.1"
    line = ["musterpoint", "torchrun", *flags.split(), "--hang-after", "300ms", "--no-python", "sleep", 99]
    assert "no rank has printed anything for 300ms; restart 1 of 1" in run(*line, code=1)
    assert 'job "a": failed' in run("musterpoint", "status", "--store", f"127.0.0.1:{port}")
