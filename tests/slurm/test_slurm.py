"""The manual's batch script, as written, on a real Slurm cluster in namespaces."""

import re
import shutil
from pathlib import Path

from manual import code_blocks
from programs import run

HERE = Path(__file__).parent
# Stands in for the training script where only the signals matter.
SAVER = """
import os, signal, time

def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1)
    print("saved", flush=True)
    os._exit(0)

signal.signal(signal.SIGTERM, save)
print("running", os.environ["RANK"], os.environ["WORLD_SIZE"], flush=True)
while True:
    time.sleep(0.05)
"""


def in_lab(folder, script):
    [recipe] = code_blocks("deployment.md", "Slurm")[:1]
    (folder / "job.sh").write_text(recipe)
    variables = {"GLOO_SOCKET_IFNAME": "eth0", "XDG_CONFIG_HOME": folder}
    return run(HERE / "lab", 4, "bash", "-ec", f"cd {folder}\n{script}", **variables)


def test_the_batch_script_trains_as_one_job(tmp_path):
    shutil.copy(HERE.parent / "interop" / "all_reduce.py", tmp_path / "train.py")
    # `--wait` gives the job's exit code, but looks only every few seconds.
    in_lab(
        tmp_path,
        """
        sbatch --output=out job.sh
        while [ -n "$(squeue -h)" ]; do sleep 0.2; done
        scontrol show job 1 | grep 'JobState=COMPLETED' || { cat out; exit 1; }
    """,
    )
    output = (tmp_path / "out").read_text()
    assert sorted(re.findall(r"rank (\d) of 4 has sum 10", output)) == list("0123"), output


def test_scancel_lets_every_worker_save_and_leaves_nothing(tmp_path):
    (tmp_path / "train.py").write_text(SAVER)
    left = in_lab(
        tmp_path,
        """
        sbatch --output=out job.sh >/dev/null
        until [ "$(grep -sc running out)" = 4 ]; do sleep 0.1; done
        scancel 1
        while [ -n "$(squeue -h)" ]; do sleep 0.2; done
        ps -eo stat=,comm= | grep -E '^[^Z]+ (musterpoint|python)' || true
    """,
    )
    output = (tmp_path / "out").read_text()
    assert (output.count("running"), output.count("saved"), left) == (4, 4, ""), output
    assert "restart" not in output


# Trains between two waits, so that others can try its store meanwhile.
TRAINER = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
print("store", os.environ["MUSTERPOINT_STORE"], flush=True)
dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])).wait(["go"])
total = torch.ones(1)
dist.all_reduce(total)
print("sum", int(total))
dist.destroy_process_group()
"""
# A second user, who can run the command but has a home of their own.
SECOND_USER = """
    install -m 755 "$(command -v musterpoint)" /run/musterpoint
    install -d -o 4242 /run/home
    second="setpriv --reuid 4242 --regid 4242 --clear-groups env -C / XDG_CONFIG_HOME=/run/home PATH=/run:/usr/bin"
    attempt() { "$@" >reply 2>&1 && echo admitted || echo "refused $(grep -c 'MUSTERPOINT_TOKEN.*--allow' reply)"; }
"""


def test_three_hosts_train_with_no_flag_while_a_fourth_and_a_second_user_are_refused(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    results = in_lab(
        tmp_path,
        f"""
        {SECOND_USER}
        srun -N3 -w node[1-3] musterpoint run -n 1 --nodes 3 -- python train.py >out 2>log &
        until [ "$(grep -sc store out)" = 3 ]; do sleep 0.1; kill -0 $!; done
        store=$(awk '{{ print $3; exit }}' out)
        coordinator=node1:$(ip netns exec node1 ss -Hltn | grep -om1 '\\b2[0-9]\\{{4\\}}\\b')
        for address in $store $coordinator; do
            attempt ip netns exec node4 env XDG_CONFIG_HOME=/run/elsewhere musterpoint kv set go 1 --store $address
            attempt ip netns exec node1 $second musterpoint kv set go 1 --store $address
            attempt ip netns exec node2 $second musterpoint kv set go 1 --store $address
        done
        with_token="$second MUSTERPOINT_TOKEN=$(musterpoint token)"
        attempt ip netns exec node1 $with_token musterpoint kv set go 1 --store $store
        wait $!
    """,
    )
    assert results.splitlines() == ["refused 1"] * 6 + ["admitted"]
    assert (tmp_path / "out").read_text().count("sum 3") == 3
    assert "user 4242 of this machine" in (tmp_path / "log").read_text()


def test_a_second_user_sees_totals_but_neither_the_store_nor_the_page_unless_let_in(tmp_path):
    results = in_lab(
        tmp_path,
        f"""
        {SECOND_USER}
        get='exec 3<>/dev/tcp/127.0.0.1/9090; printf "GET $0 HTTP/1.0\\r\\n\\r\\n" >&3; head -1 <&3 | cut -d" " -f2'
        for flag in "" --page --allow=127.0.0.1; do
            musterpoint serve --metrics 127.0.0.1:9090 $flag >/dev/null 2>&1 &
            musterpoint probe 127.0.0.1:9090 >/dev/null
            echo $(bash -c "$get" /) $(for path in / /healthz /metrics; do $second bash -c "$get" $path; done) \\
                $(attempt $second musterpoint kv set key 1)
            kill $! && wait $!
        done
        # Root is let in to the second user's store, and that user to their own.
        $second musterpoint serve >/dev/null &
        echo $(attempt musterpoint kv add n) $(attempt $second musterpoint kv add n)
        musterpoint run -n 1 -- $second musterpoint kv set key 1 2>&1 | grep -c '^\\[0\\].*MUSTERPOINT_TOKEN'
        attempt srun -N2 musterpoint run -n 1 true; grep -c -- '--nodes 2.*--standalone' reply
    """,
    )
    assert results.splitlines() == [
        "200 404 200 200 refused 1",
        "200 200 200 200 refused 1",
        "200 200 200 200 admitted",
        "admitted admitted",
        "1",
        "refused 0",
        "2",
    ]
