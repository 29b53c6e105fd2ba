import os
import shutil
import stat
from pathlib import Path

import pytest
import yaml

import fedsim
from fedsim.deployment import issuing
from fedsim.deployment.address import Address
from fedsim.deployment.kit import Kit
from fedsim.engine.build import resolve_code

from deploying import SCENARIO, SITES, make_kits, write_rows
from support import contents, write

READING = """
    from typing import Annotated
    from fedsim import Client
    from fedsim.scenario.options import INPUT

    class Reading(Client):
        def __init__(self, extra: Annotated[str, INPUT]):
            self.extra = extra
"""


def test_each_kit_has_only_its_own_secret_and_no_data():
    write_rows()
    kits = make_kits()
    secrets = {path.relative_to(kits).as_posix(): text for path, text in contents(kits).items() if b"PRIVATE" in text}
    assert sorted(secrets) == ["authority/ca.key", "server/server.key", *(f"sites/{site}/site.key" for site in SITES)]
    assert len(set(secrets.values())) == len(secrets)
    if os.name == "posix":
        assert {stat.S_IMODE(path.stat().st_mode) for path in [kits, *kits.rglob("*")]} == {0o600, 0o700}
    everything = b"".join(contents(kits).values())
    assert str(Path.cwd()).encode() not in everything and "früher".encode() not in everything
    assert b"<<" not in everything
    for role in ("server", "sites/a"):
        (service,) = yaml.safe_load((kits / role / "compose.yaml").read_text())["services"].values()
        assert service["command"][:3] == ["deploy", role.partition("s/")[0], "/kit"]


def test_the_users_files_go_along_with_those_that_they_import():
    write("code/nets/helper.py", "WIDTH = 3")
    write("code/nets/net.py", "import torch, helper\ndef net():\n    return torch.nn.LazyLinear(helper.WIDTH)")
    write("code/method.py", "from fedsim.strategies import FedAvg\nclass Own(FedAvg): pass")
    write("code/unused.py", "")
    kits = make_kits(SCENARIO | {"model": "./code/nets/net.py:net", "strategy": "./code/method.py:Own"})
    shutil.rmtree("code")
    own = Kit.open(kits / "sites/b", "site")
    files = sorted(path.relative_to(own.path).as_posix() for path in contents(own.path / "files"))
    assert files == ["files/method.py", "files/nets/helper.py", "files/nets/net.py"]
    assert resolve_code(own.document((), ()))[0]["strategy"]["name"] == f"{own.path.resolve()}/files/method.py:Own"
    assert own.fingerprint == Kit.open(kits / "server", "server").fingerprint
    write(own.path / "files/nets/helper.py", "WIDTH = 4")
    assert Kit.open(own.path, "site").fingerprint != own.fingerprint


@pytest.mark.parametrize(
    ("source", "carried"),
    [("own/a.csv", ["a.csv"]), ("own/more", ["more/b.csv"]), ("own/make.py:rows", ["make.py", "wording.py"])],
)
def test_what_an_option_reads_goes_along(source, carried):
    for name in ("a.csv", "more/b.csv", "more/.hidden", "wording.py"):
        write(f"own/{name}", "")
    write("own/make.py", "import wording\ndef rows(): pass")
    write("own/reading.py", READING)
    kits = make_kits(SCENARIO | {"strategy": "fedavg", "client": {"name": "own/reading.py:Reading", "extra": source}})
    shutil.rmtree("own")
    own = Kit.open(kits / "sites/b", "site")
    files = own.path.resolve() / "files"
    assert {path.relative_to(files).as_posix() for path in contents(files)} == {*carried, "reading.py"}
    assert resolve_code(own.document((), ()))[0]["client"]["extra"] == str(files / source.removeprefix("own/"))


@pytest.mark.parametrize("source", ["absent.csv", "*.csv", "absent.py:rows"])
def test_an_input_that_cannot_go_along_is_refused(source):
    write("a.csv", "")
    write("reading.py", READING)
    with pytest.raises(fedsim.InputError, match=r"client\.extra: there is no file"):
        make_kits(SCENARIO | {"strategy": "fedavg", "client": {"name": "reading.py:Reading", "extra": source}})
    assert not Path("kits").exists()


def test_sites_are_added_and_revoked_and_nothing_is_overwritten():
    kits = make_kits()
    before, server = contents(kits), Kit.open(kits / "server", "server")
    for again in (make_kits, lambda: issuing.add_site(kits, "A")):
        with pytest.raises(fedsim.InputError, match=r"already exists|two sites"):
            again()
    assert contents(kits) == before
    issuing.add_site(kits, "Zürich")
    issuing.revoke_site(kits / "server", "a")
    assert sorted(server.admitted().values()) == ["Zürich", "b", "c"]
    with pytest.raises(fedsim.InputError, match="admits no site 'a'"):
        issuing.revoke_site(kits, "a")


@pytest.mark.parametrize("names", [["a", ""], ["../x"], ["a b"], ["con"], ["x."], ["-a"], list(map(str, range(201)))])
def test_bad_names_are_refused(names):
    with pytest.raises(fedsim.InputError, match="--sites"):
        issuing.check_names(names, "--sites")


@pytest.mark.parametrize(
    "text", ["host", "host:0", "host:65536", "https://host:1", "a b:1", "[1:2]:3", "$(x):1", ":80"]
)
def test_bad_addresses_are_refused(text):
    with pytest.raises(fedsim.InputError, match="is not HOST:PORT"):
        Address.parse(text, "--address")


def test_only_an_address_on_loopback_keeps_the_server_there():
    listening = [str(Address.parse(text, "").to_listen_on()) for text in ("localhost:1", "[::1]:1", "fl.example.org:1")]
    assert listening == ["localhost:1", "[::1]:1", "0.0.0.0:1"]


def test_what_cannot_be_deployed_is_refused():
    with pytest.raises(fedsim.InputError, match="centralized pools the sites' rows"):
        make_kits(SCENARIO | {"strategy": "centralized"})
    with pytest.raises(fedsim.InputError, match="quorum: it is 4, but --sites names 3"):
        make_kits(SCENARIO | {"quorum": 4})
    assert not Path("kits").exists()
    kits = make_kits()
    with pytest.raises(fedsim.InputError, match="this kit is for `fedsim deploy server`"):
        Kit.open(kits / "server", "site")
    with pytest.raises(fedsim.InputError, match="there is no kit here"):
        Kit.open(kits, "server")
    with pytest.raises(fedsim.InputError, match="every machine must have the same"):
        Kit.open(kits / "server", "server").document(["train.lr=1"], ("quorum",))
    with pytest.raises(fedsim.InputError, match="the rows are at the sites"):
        fedsim.run(kits / "server/scenario.yaml")
