"""Having Linux hold a study's process to the files that a site offers it, by Landlock (kernel 5.13 or later).

The numbers are those of the kernel's `linux/landlock.h`. They are the same on every processor.
"""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_EXECUTE, _WRITE_FILE, _READ_FILE, _LIST, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_READ, _OF_A_FILE = _EXECUTE | _READ_FILE | _LIST, _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_WRITE = (1 << 15) - 1 - _MAKE_DEVICES
# By the version of Landlock that first has them.
_FILE_RIGHTS = {1: (1 << 13) - 1, 2: 1 << 13, 3: _TRUNCATE, 9: 1 << 16}  # the last is to reach a local socket
_NETWORK_RIGHTS = {4: 0b0011, 11: 0b1100}  # TCP, and UDP
_SCOPES = {6: 0b11}  # abstract sockets, and signals

_SYSTEM = (
    *("/usr", "/lib", "/lib64", "/bin", "/opt/rocm", "/nix/store", "/proc", "/sys"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/os-release"),
)
_FOR_NETWORK = (
    *("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/gai.conf"),
    *("/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust"),
)
_DEVICES = "null", "zero", "random", "urandom", "nvidia*", "dri", "kfd"


def landlock_version() -> int:
    """0 where there is none."""
    if sys.platform != "linux":
        return 0
    try:
        return _call(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return 0


@dataclass(frozen=True)
class Confinement:
    kit: Path
    """A folder that holds it is opened only around it, so the key, the log and other studies stay out of reach."""
    readable: tuple[Path, ...]
    listable: tuple[Path, ...]
    writable: tuple[Path, ...]
    has_network: bool

    def enter(self) -> None:
        """It holds for the calling thread, and for the threads and processes that this starts from now on."""
        assert threading.active_count() == 1, "another thread would stay free, and code can choose what it calls"
        version = landlock_version()
        files, network, scopes = (
            sum(rights for since, rights in table.items() if since <= version)
            for table in (_FILE_RIGHTS, _NETWORK_RIGHTS, _SCOPES)
        )
        handled = struct.pack("=QQQ", files, 0 if self.has_network else network, scopes)
        ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
        try:
            for root, rights in self._grants():
                for path, own in _around(root.resolve(), rights & files, self.kit.resolve()):
                    _allow(ruleset, path, own)
            ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
            _call(_RESTRICT_SELF, ruleset, 0)
        finally:
            os.close(ruleset)

    def _grants(self) -> Iterator[tuple[Path, int]]:
        system = map(Path, (*_SYSTEM, *(_FOR_NETWORK if self.has_network else ())))
        certificates = _paths_in("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")
        yield from ((path, _READ) for path in (*system, *certificates, *_software(), *self.readable))
        yield from ((path, _LIST) for path in self.listable)
        devices = (path for pattern in _DEVICES for path in Path("/dev").glob(pattern))
        yield from ((path, _WRITE) for path in (*devices, *self.writable))
        yield Path("/proc/self/task"), _WRITE_FILE | _TRUNCATE  # CUDA names its threads there


def _software() -> Iterator[Path]:
    yield from map(Path, sys.path)
    yield from (Path(prefix, name) for prefix in (sys.prefix, sys.base_prefix) for name in ("bin", "lib", "pyvenv.cfg"))
    package = Path(__file__).parents[2]
    yield from (package, *(path for path in package.iterdir() if path.is_symlink()))  # in a clone, parts are links
    yield from _paths_in("LD_LIBRARY_PATH")


def _paths_in(*variables: str) -> Iterable[Path]:
    return [Path(text) for name in variables for text in os.environ.get(name, "").split(os.pathsep) if text]


def _around(path: Path, rights: int, hidden: Path) -> Iterator[tuple[Path, int]]:
    """Landlock can only allow, so a folder that holds the hidden one is allowed entry by entry."""
    if not hidden.is_relative_to(path):
        yield path, rights
    elif path != hidden:
        yield path, rights & _LIST
        for entry in path.iterdir():
            if not entry.is_symlink():
                yield from _around(entry, rights, hidden)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        opened = os.open(path, os.O_PATH)
        try:
            if rights := rights if path.is_dir() else rights & _OF_A_FILE:
                _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
        finally:
            os.close(opened)


def _call(*arguments: int | bytes) -> int:
    system = ctypes.CDLL(None, use_errno=True)
    result: int = system.syscall(*(each if isinstance(each, bytes) else ctypes.c_long(each) for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
