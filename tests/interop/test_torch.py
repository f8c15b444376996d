from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from programs import finish, run, running

JOB = Path(__file__).with_name("all_reduce.py")


def client(port, **options):
    return dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=30), **options)


def test_every_tcpstore_method_on_our_server(port):
    store = client(port, world_size=2)
    other = store.clone()
    assert (store.host, store.port, store.libuvBackend) == ("127.0.0.1", port, True)
    assert store.has_extended_api()

    store.set("k", "a")
    store.append("k", "b")
    assert store.get("k") == b"ab"
    assert [store.compare_set("k", old, "c") for old in ("wrong", "ab")] == [b"ab", b"c"]
    assert [store.add("n", amount) for amount in (5, -7)] == [5, -2]
    large = bytes(range(256)) * (32 << 10)
    store.multi_set(["empty", "large"], [b"", large])
    assert store.multi_get(["n", "empty", "large"]) == [b"-2", b"", large]
    assert store.check(["k", "n"]) and not store.check(["k", "absent"])
    assert store.delete_key("large") and not store.delete_key("large")
    assert (sorted(store.list_keys()), store.num_keys()) == (["empty", "k", "n"], 4)

    store.queue_push("q", "first")
    assert (store.queue_len("q"), store.queue_pop("q")) == (1, b"first")
    with pytest.raises(dist.QueueEmptyError):
        store.queue_pop("q", block=False)

    store.set_timeout(timedelta(milliseconds=100))
    assert store.timeout == timedelta(milliseconds=100)
    for call in (lambda: store.wait(["absent"]), lambda: store.get("absent"), lambda: store.barrier("b", 2)):
        with pytest.raises(dist.DistStoreError):
            call()
    store.set_timeout(timedelta(seconds=30))

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(lambda: (other.get("late"), other.queue_pop("q"), other.barrier("b", 2)))
        store.set("late", "here")
        store.queue_push("q", "second")
        store.barrier("b", 2)
        assert waiting.result() == (b"here", b"second", None)
    assert run("musterpoint", "kv", "get", "late", MUSTERPOINT_STORE=f"127.0.0.1:{port}") == "here"


def test_our_client_on_pytorchs_server():
    with running("peer", "tour", "127.0.0.1:29600") as ours:
        # This returns only once our client has registered as the second worker.
        server = client(29600, world_size=2, is_master=True)
        assert finish(ours) == "toured\n"
    assert dist.PrefixStore("tour", server).get("late") == b"here"


@pytest.mark.parametrize("ours_first", [True, False])
def test_our_prefixed_barrier_meets_pytorchs(port, ours_first):
    theirs, observer = dist.PrefixStore("p", client(port)), client(port)
    arrivals = [lambda: run("peer", "meet-prefixed", f"127.0.0.1:{port}", "b", 2), lambda: theirs.barrier("b", 2)]
    first, second = arrivals if ours_first else reversed(arrivals)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(first)
        while not observer.check(["p/b/num_members"]):
            assert not waiting.done()
        second()
        waiting.result()
    assert observer.get("p/b/num_members") == b"2"


def outside_store(port):
    return {"TORCHELASTIC_USE_AGENT_STORE": True, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def assert_two_ranks_sum(start):
    with ExitStack() as stack:
        processes = [stack.enter_context(start(index)) for index in range(2)]
        lines = [line for process in processes for line in finish(process).splitlines() if " has sum " in line]
    assert sorted(lines) == ["rank 0 of 2 has sum 3", "rank 1 of 2 has sum 3"]


def test_gloo_all_reduce_through_env(port):
    assert_two_ranks_sum(lambda rank: running("python", JOB, RANK=rank, WORLD_SIZE=2, **outside_store(port)))


def test_torchrun_static(port):
    options = f"--nnodes=2 --master-addr=127.0.0.1 --master-port={port} --local-addr=127.0.0.1".split()
    assert_two_ranks_sum(lambda node: running("torchrun", *options, f"--node-rank={node}", JOB, **outside_store(port)))
    assert client(port).num_keys() > 0


def test_torchrun_c10d(port):
    options = f"--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --rdzv-id=job".split()
    assert_two_ranks_sum(
        lambda _: running("torchrun", *options, "--rdzv-conf=is_host=0", "--local-addr=127.0.0.1", JOB)
    )
    assert client(port).check(["torch.rendezvous.job"])
