"""The store's client and server, in both forms."""

import asyncio
import errno
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import musterpoint
import musterpoint.asyncio
import pytest
from programs import eventually


class Blocking:
    """An asyncio store, called as the other form is."""

    def __init__(self, store):
        self.store = store

    def with_prefix(self, prefix):
        return Blocking(self.store.with_prefix(prefix))

    def __getattr__(self, name):
        return lambda *args, **named: asyncio.run(getattr(self.store, name)(*args, **named))


@pytest.fixture(params=["blocking", "asyncio"])
def store(request, musterpoint_store):
    return musterpoint_store if request.param == "blocking" else Blocking(asyncio.run(musterpoint.asyncio.connect()))


def test_keys(store):
    assert store.set("é", b"1") is None
    store.append("é".encode(), bytearray(b"2"))
    assert (store.add("é", 30), store.add("new"), store.get("é")) == (42, 1, b"42")
    assert [store.compare_set("lock", b"", name) for name in (b"me", b"you")] == [b"me", b"me"]
    assert [store.compare_set(key, b"me", b"me") for key in ("lock", "gone")] == [b"me", b""]
    store.multi_set({"a": memoryview(b"abc")[::2], b"\xff": b""})
    assert store.multi_get(iter([b"\xff", "a"])) == [b"", b"ac"]
    assert (store.check(["a", "lock"]), store.check("lock"), store.check(["a", "b"])) == (True, True, False)
    assert (store.delete("a"), store.delete("a"), store.try_get("a")) == (True, False, None)
    store.with_prefix("job").multi_set([("k", bytes(5 << 20))])
    assert (store.with_prefix("job").list_keys(), len(store.get("job/k")), store.num_keys()) == ([b"k"], 5 << 20, 5)


def test_queues(store):
    for item in (b"1", b"2"):
        store.queue_push("q", item)
    assert [store.queue_len("q"), store.queue_pop("q"), store.try_queue_pop("q")] == [2, b"1", b"2"]
    assert store.try_queue_pop("q") is None


def test_a_timeout_has_the_absent_keys(store):
    store.set("a", b"")
    with pytest.raises(TimeoutError, match='^timed out .* "b" "c"$') as caught:
        store.wait(["a", "b", "c"], timeout=timedelta(milliseconds=20))
    assert caught.value.missing_keys == [b"b", b"c"]
    for call in (store.get, store.multi_get, store.queue_pop, lambda key, **named: store.barrier(key, 2, **named)):
        with pytest.raises(musterpoint.Timeout):
            call("b", timeout=0.02)
    assert store.get("a", timeout=math.inf) == b""


def test_wrong_arguments_change_nothing(store):
    for call in (
        lambda: store.set(1, b""),
        lambda: store.set("k", "text"),
        lambda: store.set("k", 3),
        lambda: store.set("k", [1, 2]),
        lambda: store.multi_set({"k": b"", "other": None}),
        lambda: store.add("k", 1.5),
        lambda: store.wait(["k", None]),
        lambda: store.wait(7),
        lambda: store.get("k", timeout="3"),
    ):
        pytest.raises(TypeError, call)
    for call in (
        lambda: store.get("k", timeout=-1),
        lambda: store.get("k", timeout=math.nan),
        lambda: store.barrier("k", -1),
        lambda: store.set("\ud800", b""),
        lambda: store.set("k", bytes(9 << 20)),
    ):
        pytest.raises(ValueError, call)
    pytest.raises(OverflowError, store.add, "k", 1 << 63)
    assert store.num_keys() == 0


def test_threads_share_a_store_and_one_that_waits_holds_up_none(store):
    with ThreadPoolExecutor(9) as pool:
        waiting = pool.submit(store.get, "done")
        sums = list(pool.map(lambda _: store.add("count"), range(800)))
        list(pool.map(lambda _: store.barrier("all", 8), range(8)))
        store.set("done", b"yes")
    assert (sorted(sums), waiting.result()) == (list(range(1, 801)), b"yes")


def test_a_store_that_is_lost_or_never_comes(store, musterpoint_server):
    musterpoint_server.close()
    with pytest.raises(ConnectionError, match="lost the connection"):
        store.get("k")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(TimeoutError, match="refused"):
            musterpoint.Store(closed.getsockname(), timeout=0.1)
        with pytest.raises(TimeoutError, match="refused"):
            musterpoint.join("group", size=1, store=closed.getsockname(), timeout=0.1)


def test_addresses(musterpoint_server, monkeypatch):
    monkeypatch.setenv("MUSTERPOINT_STORE", " ")
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    monkeypatch.setenv("MASTER_PORT", f"{musterpoint_server.port}\n")
    with musterpoint.Store() as store:
        assert store.add("k") == musterpoint.Store(f" {musterpoint_server.address} ").add("k", 0)
    pytest.raises(musterpoint.Error, store.add, "k")
    pytest.raises(TypeError, musterpoint.Store, 29500)
    for wrong in ("localhost", "localhost:0", ""):
        pytest.raises(ValueError, musterpoint.Store, wrong)
    with pytest.raises(ValueError, match="only a job or a registry can use etcd; give a store's own address$"):
        musterpoint.Store("etcd://me:secret@localhost")
    with pytest.raises(OSError, match=str(musterpoint_server.port)) as caught:
        musterpoint.Server(musterpoint_server.address)
    assert caught.value.errno == errno.EADDRINUSE
    with musterpoint.Server(allow="10.0.0.0/8, 192.168.0.0/16") as guarded, pytest.raises(musterpoint.Error):
        musterpoint.Store(guarded.address, timeout=0.2)


def test_a_cancelled_pop_loses_no_item(musterpoint_store):
    async def main():
        async with musterpoint.asyncio.connect() as store:
            for number in range(200):
                popping = asyncio.create_task(store.queue_pop("q"))
                await asyncio.sleep(0)
                # This blocks the loop, so the pop may have completed when it is cancelled.
                musterpoint_store.queue_push("q", b"item")
                for _ in range(number % 5):
                    musterpoint_store.num_keys()
                popping.cancel()
                await asyncio.wait([popping])
            eventually(lambda: musterpoint_store.queue_len("q") == 200)

    asyncio.run(main())


def test_thousands_of_tasks_wait_at_once(musterpoint_server):
    async def main():
        store, keys = await musterpoint.asyncio.connect(), [str(number) for number in range(3000)]
        *values, _ = await asyncio.gather(*map(store.get, keys), store.multi_set((key, key.encode()) for key in keys))
        assert values == [key.encode() for key in keys]

    asyncio.run(main())
