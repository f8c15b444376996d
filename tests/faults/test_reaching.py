"""Finding and reaching a server through a broken network."""

import re

import pytest
from programs import finish, port_of, within


def serve(host):
    server = host.start("musterpoint serve --listen *:29500")
    assert port_of(server) == 29500
    return server


def test_ipv6_dropped_silently(hosts, dns):
    server, client, _ = hosts
    serve(server)
    dns.names["store.test"] = [server.ipv6, server.ipv4]
    assert server.ipv6 in client.run(f"musterpoint probe [{server.ipv6}]:29500")
    server.drop("meta nfproto ipv6 meta l4proto tcp")

    assert server.ipv4 in client.run("musterpoint probe store.test:29500 --timeout 2s")
    assert "packets 0" not in server.run("nft list chain inet faults input"), "IPv6 was not tried first"
    with within(1.5):
        error = client.run(f"musterpoint probe [{server.ipv6}]:29500 --timeout 500ms", code=1)
    assert "no answer" in error and "firewall" in error


def test_a_host_with_ipv6_switched_off(hosts, dns):
    server, client, _ = hosts
    for host in (server, client):
        host.run("sysctl -w net.ipv6.conf.all.disable_ipv6=1")
    serve(server)
    dns.names["store.test"] = [server.ipv6, server.ipv4]
    assert client.run("musterpoint kv add n --store store.test:29500") == "1\n"
    assert server.run("musterpoint kv add n --store localhost:29500") == "2\n"
    assert (
        client.start("musterpoint serve --listen localhost:7000").stdout.readline() == "listening on 127.0.0.1:7000\n"
    )
    error = client.run(f"musterpoint probe [{server.ipv6}]:29500 --timeout 200ms", code=1)
    assert "no address of that family" in error or "no route" in error


def test_a_kernel_without_ipv6(hosts):
    # The first socket that the server opens is its dual-stack one.
    strace = "strace -D -o /dev/null -e trace=socket -e inject=socket:error=EAFNOSUPPORT:when=1"
    server = hosts[0].start(f"{strace} musterpoint serve --listen *:29500")
    assert server.stdout.readline() == "listening on 0.0.0.0:29500\n"
    assert hosts[1].run(f"musterpoint kv add n --store {hosts[0].ipv4}:29500") == "1\n"


def test_a_silent_dns_server(hosts, dns):
    dns.is_silent = True
    # The resolver itself would wait for 10 s, and must not keep the process from exiting.
    with within(2):
        error = hosts[0].run("musterpoint probe store.test:29500 --timeout 1s", code=1)
    assert dns.asked.is_set() and "name look-up: no answer" in error and "DNS server" in error


def test_a_name_that_appears_late(hosts, dns):
    server, client, _ = hosts
    serve(server)
    waiting = client.start("musterpoint kv add n --store store.test:29500")
    assert dns.asked.wait(30)
    assert "not in DNS yet" in client.run("musterpoint probe store.test:29500 --timeout 300ms", code=1)
    dns.names["store.test"] = [server.ipv4]
    assert finish(waiting) == "1\n"


@pytest.mark.parametrize(("route", "cause"), [("prohibit", "Permission denied"), ("blackhole", "Invalid argument")])
def test_a_route_that_refuses_for_a_moment(hosts, route, cause):
    server, client, _ = hosts
    serve(server)
    client.run(f"ip route add {route} {server.ipv4}")
    waiting = client.start(f"musterpoint probe {server.ipv4}:29500")
    error = client.run(f"musterpoint probe {server.ipv4}:29500 --timeout 500ms", code=1)
    assert "timed out connecting" in error and cause in error and " 1 attempt\n" not in error
    client.run(f"ip route delete {route} {server.ipv4}")
    assert server.ipv4 in finish(waiting)


def test_a_link_local_address_without_a_zone_fails_at_once(hosts):
    error = hosts[0].run("musterpoint probe [fe80::1]:29500", code=1)
    assert " 1 attempt\n" in error and "needs a zone" in error


def test_a_fifth_of_all_packets_lost(hosts):
    serve(hosts[0])
    for host in hosts:
        # Counted, not drawn by chance, so that the share is exact.
        host.drop("iif eth0 numgen inc mod 5 == 0", hooks=("input",))
    line = f"peer member {hosts[0].ipv4}:29500 --size 3 --timeout 120 mesh {'barrier ' * 5} leave"
    for member in [host.start(line) for host in hosts]:
        assert finish(member).count("Barrier") == 5
    assert int(re.search(r"packets (\d+)", hosts[0].run("nft list ruleset"))[1]) > 5


def test_a_mesh_includes_a_host_that_reached_its_own_store_over_loopback(hosts):
    host = hosts[0].start("peer member *:29500 --size 3 --host mesh leave")
    guests = [other.start(f"peer member {hosts[0].ipv4}:29500 --size 3 mesh leave") for other in hosts[1:]]
    for member in [*guests, host]:
        assert "Mesh" in finish(member)


@pytest.mark.parametrize("host_is_member", [False, True])
def test_members_dial_link_local_addresses_with_their_own_zones(hosts, host_is_member):
    # Each host's eth0 gets another index, and so another zone.
    for index, host in enumerate(hosts):
        host.run(f"ip link add link eth0 name lan index {100 + index} up type macvlan")
        host.run(f"ip address add fe80::{index + 1}/64 dev lan nodad")
    if host_is_member:
        members = [hosts[0].start("peer member *:29500 --size 3 --rank 2 --timeout 20 --host mesh leave")]
    else:
        serve(hosts[0])
        members = []
    line = f"peer member [fe80::1%lan]:29500 --size {2 + host_is_member} --timeout 20 mesh leave"
    for member in [*(host.start(line) for host in hosts[1:]), *members]:
        assert "Mesh" in finish(member)
