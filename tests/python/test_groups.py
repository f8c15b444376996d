"""Groups and jobs, in both forms."""

import asyncio
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import musterpoint
import musterpoint.asyncio
import pytest
from programs import finish, line_with

pytestmark = pytest.mark.usefixtures("musterpoint_server")


def on_each(size, member):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(member, range(size)))


def test_collectives():
    def member(rank):
        with musterpoint.join("group", size=3, rank=rank) as group:
            pytest.raises(TypeError, group.all_gather, "text")
            pytest.raises(ValueError, group.broadcast, b"", root=3)
            group.barrier()
            seed = group.broadcast(b"seed" if rank == 2 else None, root=2)
            return group.rank, group.size, group.all_gather(bytes([rank])), seed

    assert on_each(3, member) == [(rank, 3, [b"\0", b"\1", b"\2"], b"seed") for rank in range(3)]


def test_a_timeout_has_the_missing_ranks():
    with pytest.raises(TimeoutError, match="missing 0, 2-3 of 4") as caught:
        musterpoint.join("group", size=4, rank=1, timeout=0.1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.missing_ranks) == (musterpoint.Timeout, str(caught.value), [0, 2, 3])
    with pytest.raises(TimeoutError) as caught:
        next(musterpoint.Job("job", 3, rank=1, timeout=0.1))
    assert caught.value.missing_ranks == [0, 2]
    with pytest.raises(ValueError, match="give size="):
        musterpoint.join("group")


def test_an_exception_tells_the_others_why(python):
    failing = python("with musterpoint.join('group'): raise KeyError('shard')", RANK=1, WORLD_SIZE=2)
    with musterpoint.join("group", size=2) as group:
        with pytest.raises(musterpoint.MemberLost, match="KeyError: 'shard'") as caught:
            group.barrier()
    assert caught.value.missing_ranks == [1]
    finish(failing, 1)
    with pytest.raises(musterpoint.Error, match="has left"):
        group.barrier()


def test_a_member_hosts_the_store(python, musterpoint_server):
    musterpoint_server.close()
    script = """
        with musterpoint.join("group", host=os.environ["RANK"] == "0") as group:
            print(group.all_gather(b"%d" % group.rank))
    """
    for member in [python(script, RANK=rank, WORLD_SIZE=2) for rank in (1, 0)]:
        assert finish(member) == "[b'0', b'1']\n"


def test_a_job_goes_on_as_members_come_and_go(python):
    script = """
        for round in musterpoint.Job("job", (1, 3), settle=0.05):
            with round:
                print(round.size, round.restarts)
                while not round.restarts:
                    round.barrier()
    """
    first = python(script)
    line_with(first, "1 0")
    second = python(script)
    line_with(first, "2 0")
    second.kill()
    assert finish(first) == "1 1\n"


def test_a_round_has_a_fresh_store_and_a_failure_uses_a_restart():
    def member(rank):
        seen = []
        with pytest.raises(musterpoint.JobFailed, match="disk") as caught:
            for round in musterpoint.Job("job", 2, rank=rank, max_restarts=1):
                seen.append((round.number, musterpoint.Store(round.store_address).add(f"rank {rank}"), round.ended))
                round.barrier()
                round.fail("disk") if rank else round.wait()
        return seen, caught.value.missing_ranks

    assert on_each(2, member) == [([(0, 1, None), (1, 1, None)], [1])] * 2


def test_only_an_error_that_the_rounds_end_has_caused_stops_at_its_block():
    with musterpoint.Job("job", 1) as job:
        with pytest.raises(ZeroDivisionError), next(job) as round:
            raise ZeroDivisionError
        assert "failed: ZeroDivisionError" in round.wait() and round.end_kind == "failed"
        with pytest.raises(musterpoint.Timeout), next(job) as round:
            musterpoint.Store().get("absent", timeout=0.01)
        assert [round.restarts for round in job] == [2]


def test_another_thread_can_leave_a_job_that_waits():
    with ThreadPoolExecutor() as pool, musterpoint.Job("job", 2) as job:
        waiting = pool.submit(list, job)
    assert waiting.result() == []


def test_asyncio_groups():
    async def member(rank):
        async with musterpoint.asyncio.join("group", size=2, rank=rank) as group:
            assert await group.all_gather(bytes([rank])) == [b"\0", b"\1"]
            assert await group.broadcast(b"seed") == b"seed"
            await group.barrier()
            if rank == 0:
                with pytest.raises(asyncio.TimeoutError):
                    await asyncio.wait_for(group.barrier(), 0.05)
                has_cancelled.set()
            else:
                await has_cancelled.wait()
                with pytest.raises(musterpoint.MemberLost):
                    await group.barrier()
                    await group.barrier()

    async def main():
        await asyncio.gather(member(0), member(1))

    has_cancelled = asyncio.Event()
    asyncio.run(main())


def test_asyncio_jobs():
    async def member(rank):
        numbers = []
        async with musterpoint.asyncio.Job("job", 2, rank=rank) as job:
            async for round in job:
                numbers.append(round.number)
                async with round:
                    await (round.fail("once") if (round.number, rank) == (0, 1) else round.barrier())
        return numbers

    async def main():
        return await asyncio.gather(member(0), member(1))

    assert asyncio.run(main()) == [[0, 1]] * 2


def test_a_job_is_steered_in_both_forms():
    def member():
        ends = []
        with pytest.raises(musterpoint.JobStopped, match="stopped by .*@"):
            for round in musterpoint.Job("job", 1, max_restarts=0):
                has_begun.set()
                round.wait()
                ends.append(round.end_kind)
        return ends

    has_begun, control = threading.Event(), musterpoint.JobControl("job")
    with ThreadPoolExecutor() as pool:
        ends = pool.submit(member)
        has_begun.wait()
        with pytest.raises(musterpoint.Error, match="would leave 0"):
            control.drain(socket.gethostname())
        assert "is drained" in control.drain(socket.gethostname(), force=True)
        has_begun.clear()
        assert "may have a rank again" in control.undrain(socket.gethostname())
        has_begun.wait()
        assert asyncio.run(musterpoint.asyncio.JobControl().stop()) == 'job "job": stopped'
    assert ends.result() == ["restarted", "stopped"]
