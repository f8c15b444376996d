"""Discovery and locks. The Rust suite has the rules themselves."""

import asyncio
import gc
import os
import signal
import threading

import musterpoint
import musterpoint.asyncio
import pytest
from programs import finish, line_with


@pytest.fixture
def store():
    with musterpoint.Server("127.0.0.1:0") as server:
        yield server.address


def values(view):
    return [entry.value for entry in view.entries]


def test_an_entry_lasts_until_it_is_withdrawn_even_if_no_variable_has_it(store):
    musterpoint.Registry(store).register("db", "forgotten")
    gc.collect()
    registry = musterpoint.Registry(store)
    with registry.watch("db") as watch:
        with registry.register("db", "kept"):
            view = next(view for view in watch if len(view.entries) == 2)
            assert (values(view), view.holder, view.entries[0].pid) == (["forgotten", "kept"], None, os.getpid())
            assert view == watch.current() and "Entry(value=" in repr(view)
        assert values(watch.next()) == ["forgotten"]
        with pytest.raises(musterpoint.Timeout):
            watch.next(0.05)
    with pytest.raises(musterpoint.Error, match="closed"):
        watch.next()


def test_closing_a_watch_ends_a_loop_on_another_thread(store):
    watch, views, seen = musterpoint.Registry(store).watch("db"), [], threading.Event()
    thread = threading.Thread(target=lambda: [(views.append(view), seen.set()) for view in watch])
    thread.start()
    assert seen.wait(20)
    watch.close()
    thread.join(20)
    assert not thread.is_alive() and len(views) == 1


def test_a_lock_has_a_try_a_timeout_and_a_fence(store):
    registry = musterpoint.Registry(store)
    with registry.elect("db", "me") as lock:
        view = registry.watch("db").current()
        assert (view.leader, view.holder.fence, lock.held, lock.wait_lost(0.01)) == ("me", lock.fence, True, None)
        assert registry.try_lock("db") is None
        with pytest.raises(musterpoint.Timeout, match=f"pid {os.getpid()}"):
            registry.lock("db", timeout=0.05)
    assert (lock.held, lock.wait_lost()) == (False, "the lock has been released")
    with registry.try_lock("db") as later:
        assert later.fence > lock.fence
    with pytest.raises(ValueError, match="empty"):
        registry.lock("")


def test_a_block_whose_lock_was_lost_does_not_end_well(store, python):
    script = """
        with musterpoint.Registry(silence=0.5).lock("db") as lock:
            print("held")
            input()
            print(lock.held)
            sys.exit(0)
    """
    holder = python(script, MUSTERPOINT_STORE=store)
    line_with(holder, "held")
    holder.send_signal(signal.SIGSTOP)
    with musterpoint.Registry(store).lock("db", timeout=20):
        holder.send_signal(signal.SIGCONT)
        holder.stdin.write("\n")
        output = finish(holder, 1)
    assert output.startswith("False") and "musterpoint.LockLost" in output


def test_a_forked_child_neither_keeps_nor_releases_its_parents_lock(store, python):
    script = """
        with musterpoint.Registry().lock("db") as lock:
            if os.fork() == 0:
                sys.exit(lock.held)
            print("the child has exited with", os.wait()[1])
            os.fork()
            input()
    """
    holder, registry = python(script, MUSTERPOINT_STORE=store), musterpoint.Registry(store)
    assert line_with(holder, "exited").endswith(" 0\n") and registry.try_lock("db") is None
    holder.kill()
    registry.lock("db", timeout=5).release()


def test_the_asyncio_form_can_be_cancelled_and_misses_nothing(store):
    async def main():
        registry = musterpoint.asyncio.Registry(store)
        async with registry.watch("db") as watch, registry.elect("db", "me") as lock:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(registry.lock("db"), 0.05)
            async with registry.register("db", "a"):
                async for view in watch:
                    if values(view) == ["a"] and view.leader == "me":
                        break
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(watch.next(), 0.05)
            assert values(await watch.next()) == [] and await lock.wait_lost(0) is None
        await (await registry.try_lock("db")).release()

    asyncio.run(main())


def test_a_release_and_a_withdrawal_go_on_if_they_are_cancelled(store):
    async def main():
        registry = musterpoint.asyncio.Registry(store, timeout=10)
        lock, entry = await registry.lock("db"), await registry.register("db", "a")
        for ending in (lock.release(), entry.withdraw()):
            task = asyncio.ensure_future(ending)
            await asyncio.sleep(0)
            task.cancel()
        async with registry.watch("db") as watch:
            while (view := await watch.next(10)).entries or view.holder:
                pass
        assert not lock.held

    for _ in range(20):
        asyncio.run(main())


def test_the_first_view_of_a_watch_has_the_registrys_timeout():
    with musterpoint.Server("127.0.0.1:0") as server:
        registry = musterpoint.Registry(server.address, timeout=1)
        registry.register("db", "a").withdraw()
    with pytest.raises(musterpoint.Timeout):
        registry.watch("db").current()
