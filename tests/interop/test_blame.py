"""Root causes and stacks of real PyTorch jobs."""

import re
from pathlib import Path

import pytest
from campaign import faults, logs_of, our_reports, score
from manual import code_blocks
from programs import finish, line_with, port_of, run

HERE = Path(__file__).parent


@pytest.mark.parametrize("fault", faults(seed=0, count=6), ids=lambda fault: f"{fault.kind}-{fault.variant}")
def test_a_short_campaign(fault, private_namespaces):
    logs = logs_of("ours", fault)
    assert score("ours", fault, logs) == "right", logs
    if fault.kind in ("exception", "clean-up"):
        assert "\n  ValueError: the injected fault\n" in our_reports(logs).pop()
    if fault.kind == "hang":
        assert "in commit_fault (faulty.py:" in our_reports(logs).pop().splitlines()[0]


def test_a_checkpoint_that_one_rank_cannot_write_is_put_down_to_that_rank(tmp_path):
    script = f"""
import torch, torch.distributed as dist, torch.distributed.checkpoint as checkpoint

class Writer(checkpoint.FileSystemWriter):
    def write_data(self, plan, planner):
        if dist.get_rank() == 1:
            raise OSError(28, "No space left on device")
        return super().write_data(plan, planner)

dist.init_process_group("gloo")
checkpoint.save({{"weights": torch.ones(4)}}, storage_writer=Writer("{tmp_path}"))
"""
    report = run("musterpoint", "run", "-n", 2, "python", "-c", script, code=1).split("musterpoint: root cause: ")[1]
    assert report.startswith("rank 1 on ") and "not certain" not in report
    assert report.splitlines()[1] == "musterpoint:   OSError: [Errno 28] No space left on device"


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
