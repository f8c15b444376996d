"""Signals, forks and the interpreter's exit."""

import signal

import musterpoint
import pytest
from programs import eventually, finish, line_with, run, within

pytestmark = pytest.mark.usefixtures("musterpoint_server")

WAITS = {
    "get": "musterpoint.Store().get('absent')",
    "join": "musterpoint.join('group', size=2)",
    "job": "next(musterpoint.Job('job', 2))",
    "asyncio": "import asyncio, musterpoint.asyncio as a; asyncio.run(a.join('group', size=2))",
}


def wait_until_it_waits():
    eventually(lambda: any(word in run("musterpoint", "status") for word in ("awaited", "missing", "1 of 2")))


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_at_once(python, wait):
    process = python(f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {WAITS[wait]}")
    wait_until_it_waits()
    with within(1):
        process.send_signal(signal.SIGINT)
        assert finish(process, -signal.SIGINT).endswith("KeyboardInterrupt\n")


def test_a_handler_may_use_what_is_waiting_and_an_interrupted_pop_takes_nothing(python, musterpoint_store):
    process = python("""
        import signal
        def on_alarm(handler):
            signal.signal(signal.SIGALRM, lambda *_: handler())
            signal.setitimer(signal.ITIMER_REAL, 0.05)

        store, job = musterpoint.Store(), musterpoint.Job("job", 2)
        on_alarm(lambda: store.set("k", b"v"))
        assert store.get("k") == b"v"
        on_alarm(job.leave)
        assert list(job) == []
        on_alarm(lambda: 1 / 0)
        try:
            store.queue_pop("q")
        except ZeroDivisionError:
            print("interrupted")
        input()
    """)
    line_with(process, "interrupted")
    musterpoint_store.queue_push("q", b"item")
    assert musterpoint_store.queue_pop("q", timeout=10) == b"item"


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_multiprocessing(start, tmp_path, method):
    (tmp_path / "main.py").write_text(f"""
import asyncio, multiprocessing, musterpoint, musterpoint.asyncio

async def count(address):
    return await (await musterpoint.asyncio.connect(address)).add("count")

def member(store, address):
    with musterpoint.join("group", size=3, store=address) as group:
        store.add("count")
        asyncio.run(count(address))
        group.barrier()

if __name__ == "__main__":
    server = musterpoint.Server()
    store = musterpoint.Store(server.address)
    asyncio.run(count(server.address))
    arguments = (store.with_prefix("p"), server.address)
    children = [multiprocessing.get_context("{method}").Process(target=member, args=arguments) for _ in range(2)]
    for child in children:
        child.start()
    member(*arguments)
    for child in children:
        child.join()
    print([child.exitcode for child in children], store.multi_get(["p/count", "count"]))
""")
    assert finish(start("python", tmp_path / "main.py")) == "[0, 0] [b'3', b'4']\n"


def test_a_forked_child_neither_uses_nor_ends_its_parents_group(python):
    process = python("""
        with musterpoint.Server() as server, musterpoint.join("group", size=1, store=server.address) as group:
            if not os.fork():
                try:
                    group.barrier()
                except musterpoint.Error as error:
                    sys.exit(print(error))
            assert os.wait()[1] == 0
            group.barrier()
    """)
    assert "from which this one was forked" in finish(process)


def test_a_forked_child_does_not_hide_its_parents_death(python):
    parent = python("""
        server = musterpoint.Server()
        print(server.address)
        group = musterpoint.join("group", size=2, rank=1)
        if not os.fork():
            print("forked")
        input()
    """)
    address = parent.stdout.readline()
    store, group = musterpoint.Store(address), musterpoint.join("group", size=2, timeout=10)
    line_with(parent, "forked")
    parent.kill()
    pytest.raises(musterpoint.MemberLost, group.barrier)
    pytest.raises(musterpoint.Disconnected, store.get, "k", timeout=10)
    parent.wait()
    musterpoint.Server(address).close()


@pytest.mark.parametrize("hosting", ["join('it', size=2, rank=0, host=True)", "Job('it', 2, rank=0, silence=60)"])
def test_nor_does_it_keep_a_members_store_open(python, musterpoint_server, hosting):
    if "host" in hosting:
        musterpoint_server.close()
    parent = python(f"""
        member = musterpoint.{hosting}
        round = isinstance(member, musterpoint.Job) and next(member)
        if not os.fork():
            print("forked")
        input()
    """)
    job = None if "host" in hosting else musterpoint.Job("it", 2, silence=60)
    member = next(job) if job else musterpoint.join("it", size=2)
    line_with(parent, "forked")
    parent.kill()
    with within(10):
        pytest.raises(musterpoint.MemberLost, member.barrier)


def test_a_fork_leaves_other_descriptors_alone(python):
    process = python("""
        import socket
        server, (own, _), (reader, writer) = musterpoint.Server(), socket.socketpair(), os.pipe()
        socket.setdefaulttimeout(1)
        is_parent = os.fork()
        os.close(writer)
        assert os.read(reader, 1) == b""
        print(os.wait()[1], os.get_blocking(own.fileno())) if is_parent else None
    """)
    assert finish(process) == "0 True\n"


def test_a_consumer_that_is_interrupted_and_exits_loses_no_item(python):
    # The signal comes while the store is frozen, so the item is on its way for certain.
    process = python("""
        import signal, subprocess
        server = subprocess.Popen("musterpoint serve --listen 127.0.0.1:0".split(), stdout=subprocess.PIPE, text=True)
        store = musterpoint.Store(address := server.stdout.readline().split()[-1])
        store.queue_push("q", b"item")
        def interrupt(*_):
            server.send_signal(signal.SIGCONT)
            raise InterruptedError
        signal.signal(signal.SIGALRM, interrupt)
        server.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            store.queue_pop("q")
        except InterruptedError:
            print(address)
            os._exit(0)
    """)
    assert musterpoint.Store(process.stdout.readline()).queue_pop("q", timeout=5) == b"item"


def test_the_exit_is_clean_with_threads_in_the_middle_of_calls(python):
    script = """
        import asyncio, atexit, threading, musterpoint.asyncio
        server, store = musterpoint.Server(), musterpoint.Store()
        group, job = musterpoint.join(str(os.getpid()), size=1), musterpoint.Job(str(os.getpid()), 1)
        round = next(job)

        async def busy_loop():
            store = await musterpoint.asyncio.connect()
            while True:
                await store.add("k")

        busy = lambda: all(store.add("k") for _ in iter(int, 1))
        for work in (lambda: store.get("absent"), busy, round.wait, lambda: asyncio.run(busy_loop())):
            threading.Thread(target=work, daemon=True).start()
        atexit.register(lambda: print(store.add("k") > 0))

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)

        slow = Slow()
        time.sleep(0.1)
    """
    for process in [python(script) for _ in range(6)]:
        assert (*process.communicate(timeout=30), process.returncode) == ("True\n", "", 0)
