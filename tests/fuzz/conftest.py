import logging
import socket

import pytest


@pytest.fixture(autouse=True)
def _cut_off(monkeypatch, caplog):
    """Generated input finds no data but the test's own, and no network."""

    def refuse(*arguments, **options):
        pytest.fail("generated input reached for the network")

    monkeypatch.delenv("FEDSIM_DATA", raising=False)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    caplog.set_level(logging.ERROR, "fedsim")
