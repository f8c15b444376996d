import socket
import ssl
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from programs import port_of, run, running

JOB = Path(__file__).with_name("all_reduce.py")
SECURITY_PAGE = Path(__file__).parents[2] / "docs" / "security.md"


def make_certificates(folder):
    """Runs the commands that the documentation gives."""
    commands = SECURITY_PAGE.read_text().split("```sh\n")[1].split("```")[0]
    run("sh", "-ec", f"cd {folder}\n{commands}")
    return {"tls_cert": f"{folder}/node.pem", "tls_key": f"{folder}/node.key", "tls_ca": f"{folder}/ca.pem"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def foreign(tmp_path_factory, files):
    return make_certificates(tmp_path_factory.mktemp("foreign")) | {"tls_ca": files["tls_ca"]}


def variables(files):
    return {f"TORCH_TCPSTORE_{name.upper()}": path for name, path in files.items()}


@pytest.fixture
def server(files):
    with running("musterpoint", "serve", "--listen", "127.0.0.1:0", **variables(files)) as process:
        process.port = port_of(process)
        yield process


def client(port, **files):
    return dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=3), **files)


def test_pytorch_connects_to_our_server(server, files):
    store, value = client(server.port, **files), bytes(range(256)) * (16 << 10)
    store.set("k", value)
    assert store.clone().get("k") == value


def test_our_client_connects_to_pytorchs_server(files, foreign):
    theirs = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, **files)
    address = f"127.0.0.1:{theirs.port}"
    assert run("peer", "tour", address, **variables(files)) == "toured\n"
    assert "requires TLS" in run("peer", "tour", address, code=1)
    assert "another CA" in run("peer", "tour", address, code=1, **variables(foreign))


def test_our_tls_client_recognises_pytorchs_plain_server(files):
    theirs = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    assert "plain text" in run("peer", "tour", f"127.0.0.1:{theirs.port}", code=1, **variables(files))


def test_pytorch_is_told_why_it_is_refused(server, port, files, foreign):
    with pytest.raises(dist.DistError, match="requires TLS"):
        client(server.port)
    assert "plain text" in server.stderr.readline()
    with pytest.raises(dist.DistError):
        client(server.port, **foreign)
    assert "another CA" in server.stderr.readline()
    with pytest.raises(dist.DistError, match="TLS"):
        client(port, **files)


def test_a_client_without_a_certificate_is_refused(server, files):
    context = ssl.create_default_context(cafile=files["tls_ca"])
    context.check_hostname = False
    with context.wrap_socket(socket.create_connection(("127.0.0.1", server.port))) as connection:
        with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
            connection.recv(1)
    assert "no certificate" in server.stderr.readline()


def test_a_gloo_job_runs_over_tls(files):
    output = run("musterpoint", "run", "-n", 2, "python", JOB, TORCH_TCPSTORE_TLS_REQUIRE=1, **variables(files))
    assert output.count("has sum 3") == 2
