"""Root causes and stacks of real PyTorch jobs."""

import re
from pathlib import Path

import pytest
from campaign import KINDS, faults, logs_of, our_reports, score
from manual import code_blocks
from programs import finish, line_with, port_of, run

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    "fault",
    [f for f in faults(seed=0, count=len(KINDS)) if f.kind != "package"],
    ids=lambda fault: f"{fault.kind}-{fault.variant}",
)
def test_a_short_campaign(fault, private_namespaces):
    # On a busy machine, ranks can take longer to exit than a test should wait for a hang.
    logs = logs_of("ours", fault, "4s" if fault.kind in ("hang", "absence") else "30s")
    assert score("ours", fault, logs) in ["right"] + ["right, with doubt"] * (fault.kind in ("device", "alike")), logs
    if fault.kind == "checkpoint":
        assert "\n  OSError: [Errno 28] No space left on device\n" in our_reports(logs).pop()
    if fault.kind in ("exception", "clean-up"):
        assert "\n  ValueError: the injected fault\n" in our_reports(logs).pop()
    if fault.kind == "hang":
        assert "in commit_fault (faulty.py:" in our_reports(logs).pop().splitlines()[0]


def test_pytorchs_own_timer_ends_a_worker_that_overstays_it():
    script = """
import os, signal, time, torch.distributed.elastic.timer as timer
timer.configure(timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"], signal.SIGKILL))
with timer.expires(after=1, scope="quick"):
    pass
with timer.expires(after=2, scope="slow"):
    time.sleep(99)
"""
    line = ["musterpoint", "torchrun", "--no-python", "python", "-c", script]
    assert 'was ended by its timer "slow"' in run(*line, code=137, TORCHELASTIC_ENABLE_FILE_TIMER=1)


def test_stacks_puts_the_odd_rank_first_and_shows_no_value(cluster, tmp_path):
    (tmp_path / "job.py").write_text("""
import os, time

def load(secret):
    print("ready", flush=True); time.sleep(99)

def wait(secret):
    print("ready", flush=True); time.sleep(99)

(load if os.environ["RANK"] == "2" else wait)("hunter" + "2")
""")
    port_of(cluster.start("leader", "musterpoint serve --listen '*:29400'"))
    # The second node's Python is not the worker's own process.
    workers = {"node-a": "python job.py", "node-b": "sh -c 'python job.py; true'"}
    for rank, (host, worker) in enumerate(workers.items()):
        workers[host] = cluster.start(
            host, f"musterpoint run -n 2 --nodes 2 --node-rank {rank} --job a --store leader:29400 {worker}"
        )
    for node in [*workers.values()] * 2:
        line_with(node, "ready")
    assert finish(cluster.start("node-c", "musterpoint stacks --job a --store leader:29400")).splitlines() == [
        "rank 2 on node-b",
        "    load (job.py:5)",
        "    <module> (job.py:10)",
        "ranks 0-1, 3 on node-a, node-b",
        "    wait (job.py:8)",
        "    <module> (job.py:10)",
    ]


def test_a_second_init_is_explained_and_the_remedy_works(tmp_path):
    script = """
import os, time, torch.distributed as dist
# A stale key does harm only in some rounds, so there are many, with the ranks late in turn.
for attempt in range(40):
    time.sleep(0.1 * ((attempt + int(os.environ["RANK"])) % 2))
    {}
    dist.barrier()
    dist.destroy_process_group()
"""
    line = ["musterpoint", "run", "-n", 2, "--hang-after", "10s", "python", "-c"]
    assert re.search(
        "called init_process_group again.*PrefixStore",
        run(*line, script.format('dist.init_process_group("gloo")'), code=1),
    )
    [remedy] = code_blocks("diagnosis.md", "A second init_process_group fails")
    run(*line, script.format(remedy.replace("\n", "\n    ")))
