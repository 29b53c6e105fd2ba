"""Making kits, adding and revoking sites, and renewing the server's certificate."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.common.errors import InputError, brief, suggest
from fedsim.common.files import safe_name
from fedsim.common.floor import MAX_SITES
from fedsim.common.version import __version__
from fedsim.data.spelling import in_order, name_key
from fedsim.deployment import certificates, kit
from fedsim.deployment.address import Address
from fedsim.deployment.certificates import Authority
from fedsim.deployment.kit import Kit, Manifest
from fedsim.scenario import yaml_text

if TYPE_CHECKING:
    from fedsim.deployment.packing import Packed

SERVER, SITES, AUTHORITY = "server", "sites", "authority"
_OWN_FILES = {kit.LIMITS: kit.LIMITS, kit.MAPPING: kit.MAPPING}
_NAME = re.compile(r"[^\W_][\w.-]{0,63}")


def in_site_order(names: Sequence[str]) -> list[str]:
    """The order that a simulation gives a client per file."""
    by_key = {name_key(name): name for name in names}
    return [by_key[key] for key in in_order(by_key)]


def is_name(name: str) -> bool:
    """Whether a name can be a site's or a study's. It must be safe as a folder's name on any system."""
    return bool(_NAME.fullmatch(name)) and safe_name(name) == name


def check_name(name: str, place: str, named: str) -> None:
    if not is_name(name):
        raise InputError(
            f"{place}: {brief(name)} cannot name {named}. Use up to 64 letters, digits, dots, dashes and "
            "underscores, beginning with a letter or a digit."
        )


def check_names(names: Sequence[str], place: str) -> None:
    if not 0 < len(names) <= MAX_SITES:
        raise InputError(f"{place}: there are {len(names):,} sites. Give from 1 to {MAX_SITES}.")
    seen: set[str] = set()
    for name in names:
        check_name(name, place, "a site")
        if name_key(name) in seen:
            raise InputError(f"{place}: there are two sites called {name!r}. Rename one.")
        seen.add(name_key(name))


def make_kits(out: Path, packed: "Packed | None", address: Address, sites: Sequence[str]) -> None:
    """Without a scenario, they are those of a standing federation."""
    with new_folder(out, "Choose another --out") as made:
        authority, server = Authority.create(), made / SERVER
        _ignore_in_git(made)
        _write_key(made / AUTHORITY / kit.CA_KEY, certificates.private_pem(authority.key))
        _write(made / AUTHORITY / kit.CA, certificates.certificate_pem(authority.certificate))
        manifest = Manifest(role="server", address=str(address))
        if packed:
            write_content(server, packed)
            manifest.columns, manifest.server_rows = packed.columns, packed.server_rows
        _fill(server, manifest)
        renew(made)
        for site in sites:
            path = _make_site(made, site, sites)
            if packed and site in packed.mappings:
                _write(path / kit.MAPPING, yaml_text.dump(packed.mappings[site]).encode())


def write_content(folder: Path, packed: "Packed") -> None:
    _write(folder / kit.SCENARIO, packed.scenario)
    for name, source in packed.files.items():
        _copy(source, folder / name)


def add_site(kits: Path, site: str) -> Path:
    others = list(Kit.open(kits / SERVER, "server").admitted().values())
    check_names([*others, site], "the sites")
    return _make_site(kits, site, [*others, site])


def revoke_site(folder: Path, site: str) -> Path:
    """`folder` is the kits' folder, or the server's kit alone."""
    server = Kit.open(folder if (folder / kit.MANIFEST).exists() else folder / SERVER, "server")
    if site not in (sites := sorted(server.admitted().values())):
        raise InputError(f"{server.path}: it admits no site {brief(site)}. {suggest(site, sites) if sites else ''}")
    key = server.path / kit.ADMITTED / f"{site}.pub"
    key.replace(key.with_suffix(".revoked"))
    return server.path


def renew(kits: Path, days: float = certificates.SERVER_DAYS) -> Path:
    """A new key and certificate for the server. The sites' kits stay as they are."""
    server, folder, key = Kit.open(kits / SERVER, "server"), kits / AUTHORITY, certificates.new_key()
    authority = Authority(certificates.read_key(folder / kit.CA_KEY), certificates.read_certificate(folder / kit.CA))
    certificate = authority.certify(key, server.address, days)
    _write_key(server.path / kit.SERVER_KEY, certificates.private_pem(key))
    _write(server.path / kit.CERTIFICATE, certificates.certificate_pem(certificate))
    return server.path


def _make_site(kits: Path, site: str, sites: Sequence[str]) -> Path:
    server, key, path = Kit.open(kits / SERVER, "server"), certificates.new_key(), kits / SITES / safe_name(site)
    authority = certificates.read_certificate(kits / AUTHORITY / kit.CA)
    with new_folder(path, "Move the old kit away first") as made:
        _write_key(made / kit.SITE_KEY, certificates.private_pem(key))
        _write(made / kit.CA, certificates.certificate_pem(authority))
        for name in (kit.SCENARIO, kit.FILES):
            if (server.path / name).exists():
                _copy(server.path / name, made / name)
        own = {"role": "site", "site": site, "sites": in_site_order(sites), "server_rows": None}
        _fill(made, server.manifest.model_copy(update=own))
    _write(server.path / kit.ADMITTED / f"{safe_name(site)}.pub", certificates.public_pem(key))
    return path


def _fill(folder: Path, manifest: Manifest) -> None:
    """The manifest, and the files that are for people and for Docker."""
    _write(folder / kit.MANIFEST, manifest.model_dump_json(indent=2).encode() + b"\n")
    port = Address.parse(manifest.address, "the address").port
    facts = {"address": manifest.address, "port": port, "site": manifest.site, "version": __version__}
    is_standing = not (folder / kit.SCENARIO).exists()
    role = f"standing-{manifest.role}" if is_standing else manifest.role
    templates = {
        "README.md": f"{role}.md",
        "compose.yaml": f"{role if manifest.role == 'server' else manifest.role}.yaml",
        "Dockerfile": "Dockerfile",
    }
    for name, template in (templates | (_OWN_FILES if manifest.site else {})).items():
        text = resources.files("fedsim.deployment").joinpath("templates", template).read_text(encoding="utf-8")
        _write(folder / name, re.sub(r"<<(\w+)>>", lambda found: str(facts[found[1]]), text).encode())
    _write(folder / ".dockerignore", b"*\n")  # no key may end up in an image


@contextmanager
def new_folder(path: Path, fix: str) -> Iterator[Path]:
    """It appears whole or not at all, and only its owner can enter it."""
    try:
        if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path}: it already exists, and may hold keys. {fix}.")
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        made = Path(tempfile.mkdtemp(dir=path.parent, prefix=f".{path.name}."))
        try:
            yield made
            if path.is_dir():
                path.rmdir()
            made.rename(path)
        finally:
            shutil.rmtree(made, ignore_errors=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write there: {error.strerror or error}. {fix}.") from None


def _write_key(path: Path, pem: bytes) -> None:
    """A folder with a key ignores itself, because it will be copied to machines and repositories that we never see."""
    _ignore_in_git(path.parent)
    _write(path, pem)


def _ignore_in_git(folder: Path) -> None:
    _write(folder / ".gitignore", b"*\n")


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", ".*"), dirs_exist_ok=True)
    else:
        _write(target, source.read_bytes())
