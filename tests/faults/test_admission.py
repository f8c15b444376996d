"""Who gets into a store from another host. Other users need root, and are in `tests/slurm`."""

import sys
from pathlib import Path

import pytest
from programs import finish, line_with, port_of

STRANGER = "env MUSTERPOINT_TOKEN=guess"
HOMELESS = "env XDG_CONFIG_HOME=/dev/null"
# Speaks as PyTorch does, and then tries for more.
PLAIN = """
import socket, sys, wire
def answers(request):
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as store:
        store.sendall(wire.VALIDATE + request)
        try:
            return bool(store.recv(1))
        except ConnectionResetError:
            return False
print(answers(wire.request(wire.ADD, b"/n") + wire.number(1)), answers(wire.HELLO))
"""


@pytest.fixture(autouse=True)
def shared_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "plain.py").write_text(PLAIN)
    monkeypatch.chdir(tmp_path)


def plain(host, address):
    tests = Path(__file__).parents[1]
    return host.run(f"env PYTHONPATH={tests} {sys.executable} plain.py {address.replace(':', ' ')}").split()


def names_the_remedies(text):
    return "MUSTERPOINT_TOKEN" in text and "--allow" in text


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_a_shared_home_needs_no_set_up_and_both_sides_are_told_of_a_refusal(hosts, tmp_path, family):
    server, client, _ = hosts
    store = server.start("env RUST_LOG=trace musterpoint serve --listen *:29500")
    add = f"musterpoint kv add n --store [{getattr(server, family)}]:{port_of(store)}"
    add = add if family == "ipv6" else add.replace("[", "").replace("]", "")
    assert server.run(f"{HOMELESS} {add}") == "1\n" and not (tmp_path / "musterpoint").exists()
    assert client.run(add) == "2\n"
    token = client.run("musterpoint token").strip()
    assert client.run(f"{HOMELESS} MUSTERPOINT_TOKEN={token} {add}") == "3\n"
    for who, cause in ((STRANGER, "token is not the store's"), (HOMELESS, "this side has no token")):
        refusal = client.run(f"{who} RUST_LOG=trace {add}", code=1)
        assert cause in refusal and names_the_remedies(refusal) and "guess" not in refusal
    assert plain(client, f"{server.ipv4}:29500") == ["False", "False"]
    assert client.run(add) == "4\n"

    store.terminate()
    log = store.communicate()[1]
    refusals = [line for line in log.splitlines() if "WARN" in line]
    assert len(refusals) == 4 and all(map(names_the_remedies, refusals)) and token not in log


def test_a_store_with_no_home_says_so(hosts):
    server, client, _ = hosts
    store = server.start(f"{HOMELESS} musterpoint serve --listen *:29500")
    refusal = client.run(f"musterpoint status --store {server.ipv4}:{port_of(store)}", code=1)
    assert "has no token by which" in refusal and names_the_remedies(refusal)
    assert "/dev/null/musterpoint/token" in store.stderr.readline()


def test_a_stranger_takes_no_part_in_a_job_and_pytorch_comes_only_from_its_members(hosts):
    lead, member, outsider = hosts
    options = f"-n 1 --nodes 2:3 --job j --settle 0 --store {lead.ipv4}:29400"
    Path("work").write_text("echo $MUSTERPOINT_STORE; musterpoint kv wait go")
    nodes = [host.start(f"musterpoint run {options} --node-rank {rank} sh work") for rank, host in enumerate(hosts[:2])]
    [store] = {line_with(node, "[").split()[1] for node in nodes}

    for line in (f"run {options} sh work", f"kv set go 1 --store {store}", f"status --store {lead.ipv4}:29400"):
        assert names_the_remedies(outsider.run(f"{STRANGER} musterpoint {line}", code=1))
    # The owner's look from elsewhere opens nothing to that host.
    assert outsider.run(f"musterpoint kv add n --store {store}") == "1\n"
    assert plain(outsider, store) == ["False", "False"]
    assert plain(member, store) == ["True", "False"]
    assert plain(member, f"{lead.ipv4}:29400") == ["False", "False"]
    assert names_the_remedies(member.run(f"{STRANGER} musterpoint kv set go 1 --store {store}", code=1))

    member.run(f"musterpoint kv set go 1 --store {store}")
    assert [finish(node) for node in nodes] == ["", ""]


@pytest.mark.parametrize(
    "launcher",
    ["run -n 1 --nodes 2 --store {}", "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint {} --no-python"],
)
def test_an_allow_list_in_the_variable_needs_no_token(hosts, launcher):
    setting, line = f"{HOMELESS} MUSTERPOINT_ALLOW=10.99.0.0/24,", launcher.format(f"{hosts[0].ipv4}:29400")
    for node in [host.start(f"{setting} musterpoint {line} musterpoint join all") for host in hosts[:2]]:
        assert '"size":2' in finish(node)
    # The list does not shut a job on one machine out of its own store.
    hosts[2].run(f"{setting} musterpoint run -n 1 musterpoint kv add n")
    assert "MUSTERPOINT_ALLOW" in hosts[2].run(f"env MUSTERPOINT_ALLOW=10.0.0.0/33 musterpoint {line} true", code=2)
