from collections.abc import Iterator

import pytest
from programs import port_of, running


@pytest.fixture(autouse=True)
def loopback(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def port() -> Iterator[int]:
    """The port of a fresh Musterpoint store."""
    with running("musterpoint", "serve", "--listen", "127.0.0.1:0") as server:
        yield port_of(server)
