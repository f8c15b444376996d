"""Services that hand their sockets to a successor, also under systemd's protocols and behind HAProxy."""

import os
import shutil
import signal
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path

import pytest
from programs import eventually, finish, line_with, port_of, run, running


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def successors(pid):
    return [int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@contextmanager
def service(*command, **environment):
    """Gives the first process, and a list for the ids of its successors, which are ended with it."""
    later = []
    with running(*command, **environment) as first:
        try:
            yield first, later
        finally:
            for pid in later:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def connect(endpoint):
    path = endpoint.removeprefix("unix:")
    if path == endpoint:
        host, _, port = endpoint.rpartition(":")
        return socket.create_connection((host.strip("[]"), port), timeout=30)
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(30)
    client.connect(path)
    return client


def answer(endpoint):
    with connect(endpoint) as client:
        return client.recv(100).decode()


def announcement(first, later):
    pid, _, endpoints = line_with(first, "listens on").strip().partition(" listens on ")
    later.append(int(pid))
    return int(pid), endpoints.split()


def test_the_echo_server_restarts_under_load_and_loses_no_connection():
    done = threading.Event()

    def load(endpoint):
        for served in count():
            frame = struct.pack("<iq", 8, served)
            with connect(endpoint) as client:
                client.sendall(frame)
                assert client.recv(12, socket.MSG_WAITALL) == frame
            if done.wait(0.001):
                return served

    with (
        service("echo_server", "127.0.0.1:0,unix:echo.sock", NO_COLOR=1) as (first, later),
        ThreadPoolExecutor() as pool,
    ):
        port, pid = port_of(first), first.pid
        loads = [pool.submit(load, endpoint) for endpoint in [f"127.0.0.1:{port}", "unix:echo.sock"] * 2]
        try:
            for _ in range(20):
                os.kill(pid, signal.SIGHUP)
                assert port_of(first) == port
                old, pid = pid, int(next(line for line in first.stderr if "serves" in line).split("=")[-1])
                later.append(pid)
                eventually(lambda old=old: has_ended(old))
        finally:
            done.set()
        assert all(each.result() > 20 for each in loads) and first.wait() == 0


def test_each_server_gets_its_own_sockets_back_and_a_new_program_counts():
    os.symlink(shutil.which("peer"), "current")
    with service("./current", "restarting", "localhost:0", "127.0.0.1:0", "*:0,unix:a.sock") as (first, later):
        _, endpoints = announcement(first, later)
        servers = [answer(endpoint.replace("[::]", "127.0.0.1")).split()[1] for endpoint in endpoints]
        os.remove("current")
        shutil.copy(shutil.which("peer"), "current")
        first.send_signal(signal.SIGHUP)
        pid, again = announcement(first, later)
        assert first.wait(30) == 0 and again == endpoints
        assert [answer(e.replace("[::]", "127.0.0.1")) for e in endpoints] == [f"{pid} {index}" for index in servers]
        assert os.readlink(f"/proc/{pid}/exe") == os.path.abspath("current")


def test_a_folder_that_is_a_link_is_followed_afresh_and_a_new_mode_holds(tmp_path):
    for release in ("old", "new"):
        os.mkdir(release)
        os.symlink(shutil.which("peer"), f"{release}/app")
    Path("new/orders").write_text("private")
    os.symlink("old", "current")
    with service("sh", "-c", f"cd current && exec ./app restarting unix:{tmp_path}/a.sock") as (first, later):
        announcement(first, later)
        assert os.stat("a.sock").st_mode & 0o777 == 0o666
        os.remove("current")
        os.symlink("new", "current")
        first.send_signal(signal.SIGHUP)
        announcement(first, later)
        assert os.stat("a.sock").st_mode & 0o777 == 0o600


def test_a_shutdown_stops_a_successor_that_is_starting():
    with service("peer", "restarting", "127.0.0.1:0") as (first, later):
        _, [endpoint] = announcement(first, later)
        with connect(endpoint) as draining:
            draining.recv(100)
            Path("orders").write_text("hang")
            first.send_signal(signal.SIGHUP)
            later.extend(eventually(lambda: successors(first.pid)))
            first.terminate()
            eventually(lambda: has_ended(later[-1]))
            assert first.poll() is None
        assert first.wait(30) == 0


def test_the_old_process_goes_on_while_successors_fail():
    os.symlink(shutil.which("peer"), "current")
    with service("./current", "restarting", "127.0.0.1:0,unix:a.sock") as (first, later):
        _, endpoints = announcement(first, later)
        for orders, cause in [("fail", "ended too soon"), ("hang", "not ready within 2s"), ("", "cannot start")]:
            Path("orders").write_text(orders)
            if not orders:
                os.rename("current", "away")
            first.send_signal(signal.SIGHUP)
            assert cause in line_with(first, "failed")
            assert [answer(endpoint) for endpoint in endpoints] == [f"{first.pid} 0"] * 2
            eventually(lambda: all(map(has_ended, successors(first.pid))))
        os.rename("away", "current")
        first.send_signal(signal.SIGHUP)
        pid, _ = announcement(first, later)
        assert first.wait(30) == 0 and answer("unix:a.sock") == f"{pid} 0"


def test_systemds_sockets_are_adopted_and_it_is_told_of_the_new_main_process(tmp_path):
    listen = ["--listen", "127.0.0.1:29800", "--listen", tmp_path / "a.sock", "--listen", "@b"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("notify")
        systemd.settimeout(30)
        command = ["systemd-socket-activate", *listen, "--setenv=NOTIFY_SOCKET", "peer", "restarting", "127.0.0.1:0"]
        with service(*command, NOTIFY_SOCKET=tmp_path / "notify") as (first, later):
            run("musterpoint", "probe", "unix:@b")
            _, endpoints = announcement(first, later)
            assert endpoints[:3] == ["127.0.0.1:29800", f"unix:{tmp_path}/a.sock", "unix:@b"]
            assert systemd.recv(100).split() == [b"READY=1"]
            for _ in range(2):
                old = later[-1]
                os.kill(old, signal.SIGHUP)
                pid, again = announcement(first, later)
                assert systemd.recv(100).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
                assert systemd.recv(100).split() == [b"MAINPID=%d" % pid, b"READY=1"]
                eventually(lambda old=old: has_ended(old))
                assert again == endpoints
                assert [answer(endpoints[index]) for index in (0, 1, 3)] == [f"{pid} 0", f"{pid} 0", f"{pid} 1"]


@pytest.mark.parametrize(
    "start, cause",
    [
        (["sh", "-c", 'SYSTEMD_EXEC_PID=$$ exec "$@"', "sh"], "Type=notify"),
        (["unshare", "--pid", "--kill-child"], "process 1"),
    ],
)
def test_no_restart_is_tried_where_the_successor_would_be_killed(start, cause):
    with service(*start, "peer", "restarting", "127.0.0.1:0") as (first, _):
        pid, [endpoint] = announcement(first, [])
        os.kill((successors(first.pid) or [first.pid])[0], signal.SIGHUP)
        assert cause in line_with(first, "failed") and answer(endpoint) == f"{pid} 0"


HAPROXY = """
defaults
    mode tcp
    timeout connect 30s
    timeout client 60s
    timeout server 60s
listen one
    bind 127.0.0.1:29801
    server ledger 127.0.0.1:29803 source 127.0.0.9 send-proxy check inter 100ms
listen two
    bind 127.0.0.1:29802
    server ledger 127.0.0.1:29803 source 127.0.0.9 send-proxy-v2 proxy-v2-options crc32c check inter 100ms
"""


def issue(serial):
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    if not os.path.exists("ca.pem"):
        run(*f"{new} -subj /CN=ca -keyout ca.key -out ca.pem".split())
    extensions = "-addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost"
    run(
        *f"{new} -subj /CN=own -keyout key -out cert -CA ca.pem -CAkey ca.key -set_serial {serial} {extensions}".split()
    )


def serial_shown(port):
    shown = run("sh", "-c", f"openssl s_client -connect 127.0.0.1:{port} </dev/null | openssl x509 -noout -serial")
    return int(shown.partition("=")[2], 16)


def test_the_ledger_restarts_and_renews_its_certificate_behind_haproxy_and_loses_no_call():
    issue(1)
    Path("haproxy.cfg").write_text(HAPROXY)
    routes, done = ["localhost:29801", "localhost:29802", "unix:ledger.sock"], threading.Event()
    serve = "ledger serve 127.0.0.1:29803,unix:ledger.sock cert key journal --proxy 127.0.0.9".split()

    def feed(route, client):
        sent = 0
        for sent in takewhile(lambda _: not done.wait(0.01), count(20, 20)):
            client.stdin.write("".join(f"{route} {number}\n" for number in range(sent - 20, sent)))
            client.stdin.flush()
        return sent

    with ExitStack() as stack:
        first, later = stack.enter_context(service(*serve))
        later.append(int(line_with(first, "serves").split()[1]))
        haproxy = stack.enter_context(running("haproxy", "-db", "-f", "haproxy.cfg"))
        record = 'exec ledger record "$0" ca.pem >"$1"'
        clients = [stack.enter_context(running("sh", "-c", record, *pair)) for pair in zip(routes, "abc", strict=True)]
        pool = stack.enter_context(ThreadPoolExecutor())
        stack.callback(done.set)
        feeding = [pool.submit(feed, *pair) for pair in zip(routes, clients, strict=True)]

        for serial in range(2, 6):
            for receipts in map(Path, "abc"):
                eventually(lambda file=receipts: file.exists() and f"process {later[-1]}\n" in file.read_text())
            issue(serial)
            eventually(lambda serial=serial: serial_shown(29801 + serial % 2) == serial)
            os.kill(later[-1], signal.SIGHUP)
            later.append(int(line_with(first, "serves").split()[1]))
        eventually(lambda: all(map(has_ended, later[:-1])))
        done.set()
        sent = [each.result() for each in feeding]
        for client in clients:
            finish(client)
        assert "is DOWN" not in "".join(haproxy.terminate() or haproxy.communicate())

    journal = [line.split("\t") for line in Path("journal").read_text().splitlines()]
    for route, total, receipts in zip(routes, sent, "abc", strict=True):
        own = [(peer, entry) for peer, entry in journal if route in entry]
        assert sorted(entry for _, entry in own) == sorted(f'"{route} {number}"' for number in range(total))
        assert len(Path(receipts).read_text().splitlines()) == total
        assert all(peer.startswith("user " if "unix" in route else "127.0.0.1:") for peer, _ in own)
