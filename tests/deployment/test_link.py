"""Who gets through to our own server on loopback, and what it makes of bad replies."""

import http.client
import math
import os
import shutil
import threading
from datetime import timedelta
from pathlib import Path

import httpx
import pytest
import torch
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fleet_pb2 import RegisterNodeFleetRequest
from flwr.supernode import node_auth_http_interceptor
from hypothesis import given
from hypothesis import strategies as st

import fedsim
from fedsim.deployment import certificates, issuing, wire
from fedsim.deployment.address import Address
from fedsim.deployment.connection import Connection
from fedsim.deployment.kit import Kit
from fedsim.deployment.server import KitServer
from fedsim.deployment.transport.envelopes import PIECE_BYTES, Envelope
from fedsim.deployment.transport.superlink import SuperLink

from deploying import Relay, free_port, make_kits


def serve(address=None):
    own = Kit.open(Path("kits/server"), "server")
    link = SuperLink(own.admitted)
    return link, link.serving((address or own.address).listen(), own.path / "server.crt", own.path / "server.key")


@pytest.fixture
def link():
    make_kits()
    link, serving = serve()
    with serving:
        yield link


def connect(kit="kits/sites/a", patience=0, **options):
    return Connection(Kit.open(Path(kit), "site"), patience=patience, **options)


def test_strangers_are_turned_away(link, monkeypatch):
    connect().test()
    own = Kit.open(Path("kits/sites/a"), "site")

    shutil.copytree(own.path, "unknown")
    Path("unknown/site.key").write_bytes(certificates.private_pem(certificates.new_key()))
    issuing.revoke_site(Path("kits"), "b")
    for kit in ("unknown", "kits/sites/b"):
        with pytest.raises(fedsim.InputError, match="does not admit this key"):
            connect(kit).test()

    make_kits(out="other", address=own.address)
    with pytest.raises(fedsim.InputError, match=r"certificate was not issued by other.*--ca"):
        connect("other/sites/a").test()
    shutil.copy(own.path / "site.key", "other/sites/a")
    connect("other/sites/a", extra_ca=own.path / "ca.crt").test()

    plain = http.client.HTTPConnection(*own.address, timeout=30)
    with pytest.raises((ConnectionError, http.client.HTTPException)):
        plain.request("POST", "/v1/fleet/pull-messages")
        plain.getresponse()
    plain.close()

    now = node_auth_http_interceptor.now
    monkeypatch.setattr(node_auth_http_interceptor, "now", lambda: now() + timedelta(seconds=60))
    monkeypatch.setattr(
        fedsim.deployment.connection, "datetime", type("Fast", (), {"now": lambda _: now() + timedelta(seconds=60)})
    )
    with pytest.raises(fedsim.InputError, match=r"clock is 6\d s ahead"):
        connect().test()


def test_a_public_key_without_its_private_one_is_turned_away(link):
    connection = connect()
    connection._node._fleet._interceptors[0]._private_key = certificates.new_key()
    with pytest.raises(fedsim.InputError, match="does not admit this key"):
        connection.test()


def test_a_sites_kit_cannot_submit_a_run_or_register_a_node(link):
    fleet, key = connect()._node._fleet, certificates.public_pem(certificates.new_key())
    for path, request in {
        "/v1/control/start-run": StartRunRequest(),
        "/v1/control/register-node": RegisterNodeRequest(public_key=key),
        "/v1/fleet/register-node": RegisterNodeFleetRequest(public_key=key),
        "/v1/fleet/%2e%2e/control/start-run": StartRunRequest(),
        "/v1/runtime/acquire-task": StartRunRequest(),
        "/docs": StartRunRequest(),
    }.items():
        with pytest.raises(httpx.HTTPStatusError, match="404"):
            fleet._unary_unary(path=path, rpc_method="", request=request, response_type=type(request))


def test_a_port_in_use_a_missing_server_and_an_expired_certificate():
    kits = make_kits()
    own = Kit.open(kits / "server", "server")
    with pytest.raises(fedsim.RunError, match=rf"the server at {own.address} cannot be reached.*firewall"):
        connect().test()
    issuing.renew(kits, days=-0.5)
    with serve()[1]:
        with pytest.raises(fedsim.InputError, match="the port is in use"):
            own.address.listen()
        with pytest.raises(fedsim.InputError, match=r"certificate has expired.*deploy renew"):
            connect().test()
    with pytest.raises(fedsim.InputError, match=r"server\.crt: the certificate expired on"):
        KitServer(own, None)
    issuing.renew(kits)
    with serve()[1]:
        connect().test()


def test_a_site_goes_through_its_proxy(monkeypatch):
    """The kit names a host that does not exist, so only the proxy, which ignores the name, can reach the server."""
    make_kits(address=Address("fl.invalid", 443))
    with serve(real := Address("127.0.0.1", free_port()))[1], Relay(real, is_proxy=True) as proxy:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
        connect().test()
    assert proxy.requests[0].startswith(b"CONNECT fl.invalid:443")


def echo(connection, change=lambda letter: letter, times=1):
    def work():
        for _ in range(times):
            letter, send = connection.receive()
            send(change(letter), True)

    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread


@pytest.mark.parametrize("share", [0.3, 0.7])
def test_a_transfer_goes_on_where_it_broke_and_a_model_is_fetched_once(share):
    size, real = 12 * PIECE_BYTES, Address("127.0.0.1", free_port())
    block = os.urandom(size)
    with Relay(real, breaks_after=share * 2 * size) as relay:
        make_kits(address=relay.address)
        link, serving = serve(real)
        with serving:
            thread = echo(
                connect(patience=60),
                lambda letter: Envelope(b"", {"x": letter.blocks["x"][::-1]} if letter.head else {}),
                2,
            )
            for head in (b"train", b""):
                link.post({"a": Envelope(head, {"x": block})}, math.inf)
                assert link.wait(["a"], 120) == ["a"]
                assert link.take("a").blocks == ({"x": block[::-1]} if head else {})
            thread.join()
    assert relay.has_broken and link.pieces_held == 0
    assert 2 * size < relay.carried < 2 * size + 5 * PIECE_BYTES


@pytest.mark.parametrize("block", [os.urandom, bytes])  # zeros are one piece, listed many times
def test_an_oversized_reply_is_refused(link, block):
    thread = echo(connect(patience=60), lambda _: Envelope(b"", {"x": block(8 * PIECE_BYTES)}))
    link.post({"a": Envelope(b"", {})}, 2.5 * PIECE_BYTES)
    assert link.wait(["a"], 120) == ["a"]
    with pytest.raises(ValueError, match="large"):
        link.take("a")
    thread.join()
    assert link.pieces_held == 0


def test_parts_keep_their_types_and_their_order():
    weights = {"z": torch.arange(6).reshape(2, 3).T, "a": torch.tensor(1.5, dtype=torch.bfloat16), "m": torch.ones(0)}
    parts = {"weights": weights, "lone": torch.ones(2), "small": {"k": [1, None]}, "large": ["é"] * 2000, "none": {}}
    head, back = wire.unseal(wire.Receipt, wire.seal(wire.Receipt(examples=3, loss=0.1), parts))
    assert (head.examples, head.loss, list(back), list(back["weights"])) == (3, 0.1, list(parts), list(weights))
    torch.testing.assert_close([back["weights"], back["lone"]], [weights, parts["lone"]], rtol=0, atol=0)
    assert [back[name] for name in ("small", "large", "none")] == [parts[name] for name in ("small", "large", "none")]


@given(st.data())
def test_a_damaged_letter_is_read_or_refused_and_nothing_else(data):
    head, blocks = wire.seal(wire.Receipt(), {"weights": {"w": torch.ones(3)}})
    texts = [bytearray(head), bytearray(blocks["weights"])]
    text = data.draw(st.sampled_from(texts))
    text[data.draw(st.integers(0, len(text) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert isinstance(
            wire.unseal(wire.Receipt, Envelope(bytes(texts[0]), {"weights": bytes(texts[1])})).head, wire.Receipt
        )
    except ValueError as error:
        assert str(error).startswith("it is malformed")


def test_a_server_cannot_name_a_file_outside_the_kit():
    with pytest.raises(ValueError, match="pattern"):
        wire.Terms(run="../../x", sites=[])
