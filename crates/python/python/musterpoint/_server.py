from __future__ import annotations

from collections.abc import Iterable

from . import _native
from ._types import Address, address_blocks, address_text


class Server:
    """A store in this process. It is served by a thread that needs no GIL, until it is closed or collected.

    The default is a free port on loopback, and `"*:29500"` is that port on every interface. It admits this
    user, root, and whoever has the same token. If `allow` has address blocks, such as `"10.0.0.0/8"`, it
    admits the clients in those instead. Beyond loopback, their default is `MUSTERPOINT_ALLOW`.
    """

    def __init__(self, address: Address = "127.0.0.1:0", *, allow: str | Iterable[str] = ()) -> None:
        self._server = _native.Server.bind(address_text(address), address_blocks(allow)).wait()

    @property
    def address(self) -> str:
        """Where it listens, as `HOST:PORT`."""
        return self._server.address

    @property
    def port(self) -> int:
        """The port that it listens on."""
        return self._server.port

    def close(self) -> None:
        """Disconnects its clients, and frees the port."""
        self._server.close().wait()

    def __repr__(self) -> str:
        return f"Server({self.address!r})"

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
