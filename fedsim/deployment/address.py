"""HOST:PORT, and listening there."""

import errno
import ipaddress
import re
import socket
from typing import NamedTuple

from fedsim.common.errors import InputError, brief

_FORM = re.compile(r"(?:\[(?P<six>[0-9A-Fa-f:.]+)\]|(?P<name>[A-Za-z0-9_][A-Za-z0-9_.-]{0,252})):(?P<port>[0-9]{1,5})")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, place: str) -> "Address":
        found = _FORM.fullmatch(text)
        address = found and cls(found["six"] or found["name"], int(found["port"]))
        if not found or not address or not 0 < address.port < 2**16 or (found["six"] and not address.ip):
            raise InputError(f"{place}: {brief(text)} is not HOST:PORT. Write it as fl.example.org:9092.")
        return address

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.ip.is_loopback if self.ip else self.host == "localhost"

    def to_listen_on(self) -> "Address":
        """Behind a router, the address that the sites call belongs to no interface of the server."""
        return self if self.is_loopback else Address("::" if ":" in self.host else "0.0.0.0", self.port)

    def listen(self) -> socket.socket:
        try:
            listener = socket.create_server(self, family=socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(
                    f"{self}: the port is in use. Stop the program that has it, or give another with --listen."
                ) from None
            cause = str(error.strerror).partition(" (")[0]
            raise InputError(f"{self}: cannot listen there: {cause}. Give another address with --listen.") from None
        # Its connections inherit this. Without it, each small response waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
