"""Real training across hosts, under `musterpoint run`, with real faults."""

import re
import shutil
from pathlib import Path

import pytest
from manual import code_blocks
from programs import finish, line_with, run

HERE = Path(__file__).parent


def weights(output):
    return set(re.findall(r"weights (\w+)", output))


def until_training(nodes, size):
    """Waits for a new round on each node, and gives where they resume."""
    lines = [line_with(node, "training from") for node in nodes]
    assert all(f"with {size} ranks" in line for line in lines), lines
    [step] = {int(re.search(r"step (\d+)", line)[1]) for line in lines}
    return step, [line.split()[-1] for line in lines]


def test_a_fixed_job_with_a_spare_ends_with_the_weights_of_an_undisturbed_one(cluster, tmp_path):
    expected = weights(run("musterpoint", "run", "-n", 2, "python", HERE / "ddp.py", tmp_path / "calm.pt", 70))

    def start(name):
        options = "-n 1 --nodes 2 --store leader:29400 --restarts 3 --silence 2s"
        return cluster.start(name, f"exec musterpoint run {options} -- python {HERE}/ddp.py rough.pt 70")

    leader, a = start("leader"), start("node-a")
    first, pids = until_training([leader, a], 2)
    b = start("node-b")
    [inside_a] = Path(f"/proc/{a.pid}/task/{a.pid}/children").read_text().split()
    run("nsenter", "--target", inside_a, "--pid", "sh", "-c", f"kill -KILL {pids[1]}")
    second, _ = until_training([leader, a], 2)
    a.kill()
    c = start("node-c")
    third, _ = until_training([leader, b], 2)
    cluster.hosts["node-b"].drop()
    fourth, _ = until_training([leader, c], 2)

    assert first < second < third < fourth < 70
    assert weights(finish(leader)) == weights(finish(c)) == expected
    assert len(expected) == 1


def test_an_elastic_job_from_the_manual_takes_in_a_node_and_loses_another(cluster, tmp_path):
    shutil.copy(HERE / "ddp.py", tmp_path / "train.py")
    recipe, _diagram = code_blocks("jobs.md", "Several nodes")
    recipe = recipe.replace("-n 8", "-n 1").replace("train.py", "train.py model.pt 150")
    leader, a = cluster.start("leader", recipe), cluster.start("node-a", recipe)
    b = cluster.start("node-b", f"read go\n{recipe}")
    until_training([leader, a], 2)
    print(file=b.stdin, flush=True)
    assert until_training([leader, a, b], 3)[0] > 0
    a.kill()
    until_training([leader, b], 2)
    assert weights(finish(leader)) == weights(finish(b)) != set()


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_a_framework_trains_as_one_job_on_two_nodes(cluster, framework):
    # What srun gives a launcher, which Lightning would otherwise take for the worker's own place.
    slurm = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_JOB_NAME=job SLURM_NTASKS=2 SLURM_STEP_NODELIST=leader,node-a"
    line = f"musterpoint run -n 1 --nodes 2 -- python {HERE}/with_{framework}.py"
    nodes = [
        cluster.start(name, f"{slurm} SLURM_PROCID={rank} {line}") for rank, name in enumerate(["leader", "node-a"])
    ]
    [result] = {re.search(r"result: (.*)", finish(node))[1] for node in nodes}
    assert result.startswith("16 samples, size 2, ")


def test_a_job_gets_past_each_kind_of_fault_to_the_same_weights(private_namespaces):
    tests = Path(__file__).parents[1]
    table = run("python", tests.parent / "benches/goodput.py", "--short", "Ours", PYTHONPATH=tests)
    assert "| The same weights | yes |" in table
