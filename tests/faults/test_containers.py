"""The command in a container's surroundings: as process 1, with its own /etc/hosts and network."""

import os
import re
import shlex
import signal
from pathlib import Path

import pytest
from manual import DOCS
from programs import eventually, finish, port_of, run, running, within

CONTAINER = "unshare --pid --mount-proc --kill-child"
STORE = "--store 127.0.0.1:29500"
stop_signals = pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=lambda stop: stop.name)


def process_1(container):
    """The id, as seen from outside, of the process that `unshare` started."""
    children = Path(f"/proc/{container.pid}/task/{container.pid}/children")
    eventually(children.read_text)
    pid = int(children.read_text())
    assert re.search(r"NSpid:.*\t1\n", Path(f"/proc/{pid}/status").read_text())
    return pid


def has_socket(pid):
    """A command that has a socket open is past setting up its signals."""
    try:
        return any(os.readlink(link).startswith("socket:") for link in Path(f"/proc/{pid}/fd").iterdir())
    except FileNotFoundError:
        return False


@stop_signals
@pytest.mark.parametrize("line", ["join job --size 2", "kv get key", "kv set key", "status", "probe 127.0.0.1:29500"])
def test_a_waiting_command_stops_at_once(hosts, line, stop):
    # No store is listening, and `kv set` waits for a stdin that stays open.
    command = f"env --default-signal musterpoint {line} --timeout 5m {STORE}"
    container, ordinary = hosts[0].start(f"{CONTAINER} {command}"), hosts[0].start(command)
    for process, pid, code in [(container, process_1(container), 128 + stop), (ordinary, ordinary.pid, -stop)]:
        eventually(lambda pid=pid: Path(f"/proc/{pid}/comm").read_text() == "musterpoint\n" and has_socket(pid))
        os.kill(pid, stop)
        assert process.wait(timeout=5) == code


@stop_signals
def test_process_1_stops_while_nobody_reads_its_output(hosts, stop):
    port_of(hosts[0].start("musterpoint serve"))
    setter = hosts[0].start("musterpoint kv set large")
    setter.communicate("x" * (4 << 20))
    container = hosts[0].start(f"{CONTAINER} musterpoint kv get large")
    assert container.stdout.read(1) == "x"
    os.kill(process_1(container), stop)
    assert container.wait(timeout=5) == 128 + stop


def test_run_stops_its_workers_as_process_1(hosts):
    container = hosts[0].start(f"{CONTAINER} musterpoint run -n 1 -- musterpoint status --watch")
    assert container.stdout.readline() == "[0] \n"
    os.kill(process_1(container), signal.SIGTERM)
    assert container.wait(timeout=5) == 143


def test_serve_stops_while_it_looks_its_name_up(hosts, dns):
    dns.is_silent = True
    container = hosts[0].start(f"{CONTAINER} musterpoint serve --listen store.test:29500")
    assert dns.asked.wait(30)
    with within(2):
        os.kill(process_1(container), signal.SIGTERM)
        assert finish(container) == ""


@pytest.mark.parametrize("flag", ["--listen", "--metrics"])
@pytest.mark.parametrize(
    ("host", "is_for_others"),
    [
        ("debian", True),
        ("six", True),
        ("both", True),
        ("localhost", False),
        ("ip6-loopback", False),
        ("127.0.1.1", False),
    ],
)
def test_others_reach_a_store_by_a_name_that_is_loopback_on_its_own_host(hosts, tmp_path, flag, host, is_for_others):
    names = tmp_path / "hosts"
    names.write_text(f"127.0.1.1 debian\n::1 six ip6-loopback\n{hosts[0].ipv4} both\n127.0.1.1 both\n")
    # `ip netns exec` gives its command a mount namespace of its own.
    script = f"mount --bind {names} /etc/hosts && exec musterpoint serve {flag} {host}:7000"
    with running("ip", "netns", "exec", hosts[0].name, "sh", "-c", script) as server:
        port_of(server)
        hosts[1].run(
            f"musterpoint probe {hosts[0].ipv4}:7000 --timeout {30 if is_for_others else 0}", 1 - is_for_others
        )


def test_every_example_of_an_allow_list_admits_the_cluster_and_loopback_only(hosts):
    server, client, outsider = hosts
    texts = [(DOCS / page).read_text() for page in ("deployment.md", "pytorch.md")]
    texts += [run("musterpoint", "serve", "--help")]
    lines = [shlex.split(line) for text in texts for line in re.findall(r"musterpoint serve .*--allow.*", text)]
    assert len(lines) >= 2
    # Addresses that are set aside for documentation, and here exist only on this bridge.
    for host in (server, outsider):
        host.run(f"ip address add 192.0.2.{hosts.index(host) + 1}/24 dev eth0")

    for port, allowed in enumerate({words[words.index("--allow") + 1] for words in lines}, 7000):
        port_of(server.start(f"musterpoint serve --listen *:{port} --allow {allowed}"))
        routes = [(server, "127.0.1.1"), (server, "[::1]"), (client, server.ipv4), (client, f"[{server.ipv6}]")]
        for count, (source, address) in enumerate(routes, 1):
            assert source.run(f"musterpoint kv add n --store {address}:{port} --timeout 5s") == f"{count}\n"
        assert "greeting" in outsider.run(f"musterpoint kv add n --store 192.0.2.1:{port} --timeout 1s", code=1)
