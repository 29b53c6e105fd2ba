"""A standing federation on loopback, in threads of this process or as processes of its own, driven by its commands."""

import json
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import yaml
from typer.testing import CliRunner

from fedsim.cli.main import app
from fedsim.deployment import status_files
from fedsim.deployment.connection import Connection
from fedsim.deployment.kit import Kit
from fedsim.deployment.standing import liaison
from fedsim.deployment.standing.offers import Offering
from fedsim.deployment.standing.process import load_ahead
from fedsim.deployment.standing.server import StandingServer
from fedsim.deployment.standing.site import StandingSite
from fedsim.deployment.status import status_of

from deploying import SCENARIO, SITES, free_port, sent_by

SERVER = "kits/server"
FEDAVG = SCENARIO | {"strategy": "fedavg", "model": "linear", "rounds": 2}
PRIVATE = FEDAVG | {"privacy": {"level": "example", "noise": 2, "accountant": "rdp"}}


def deploy(*words):
    """What the command prints. It raises the command's errors."""
    result = CliRunner().invoke(app, ["deploy", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def enrol(sites=SITES, limits=None):
    deploy("init", "--address", f"127.0.0.1:{free_port()}", "--sites", ",".join(sites))
    for site in sites if limits else ():
        set_limits(site, limits)


def set_limits(site, text):
    Path(f"kits/sites/{site}/limits.yaml").write_text(text)


def submit(name, scenario=FEDAVG, *more):
    Path(f"{name}.yaml").write_text(yaml.safe_dump(scenario))
    return deploy("submit", SERVER, f"{name}.yaml", *more)


def approve(study, sites=SITES):
    for site in sites:
        until(lambda site=site: at_site(site, study).get("sends"))
        deploy("approve", f"kits/sites/{site}", study)


def at_server(study):
    return status_of(Kit.open(Path(SERVER)), study)["studies"][0]


def at_site(site, study):
    found = json.loads(deploy("status", f"kits/sites/{site}", "--json"))["studies"]
    return next((each for each in found if each["name"] == study), {})


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, deploy("status", SERVER)
        time.sleep(0.05)
    return found


def reaches(study, state):
    """A study that fails says why at once."""
    until(lambda: at_server(study)["state"] in (state, "failed"))
    found = at_server(study)
    assert found["state"] == state, found
    return found


def told(study, site, words):
    until(lambda: words in at_server(study)["sites"].get(site, ""))


def parts_sent(site, study):
    """The lines of a site's log with anything that was made from its rows."""
    return [line for line in sent_by(site) if line.get("study") == study and line.get("parts")]


class Standing:
    """Threads spare each machine its imports. The studies' processes are real ones."""

    def __init__(self, stack):
        self._stack = stack
        load_ahead()

    def server(self, *overrides, reports=False):
        own = Kit.open(Path(SERVER))
        listener = self._stack.enter_context(own.address.listen())
        return self._start(own, StandingServer(own, overrides, has_reports=reports).serve, listener)

    def site(self, name, *data, overrides=()):
        own = Kit.open(Path("kits/sites", name))
        site = StandingSite(own, Offering.checked(own, data or [f"rows/{name}.csv"], (), overrides))
        return self._start(own, site.serve, Connection(own))

    def _start(self, own, serve, line):
        """Gives the function that stops it."""
        errors, ended = [], threading.Event()

        def play():
            try:
                with status_files.running(own.path / "runs"):
                    serve(line, ended)
            except Exception as error:
                errors.append(error)
                raise

        def stop():
            ended.set()
            thread.join(30)
            assert not errors and not thread.is_alive()

        (thread := threading.Thread(target=play, daemon=True)).start()
        self._stack.callback(stop)
        return stop


@contextmanager
def standing(sites=SITES, **options):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(liaison, _BUSY_SECONDS=0.1, _IDLE_SECONDS=0.1))
        (federation := Standing(stack)).server(**options)
        for site in sites:
            federation.site(site)
        yield federation
