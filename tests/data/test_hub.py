"""Data sets by their names on the Hugging Face hub, which a server on loopback stands in for."""

import json
import os
import re
import socket
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import datasets
import pytest

import fedsim

from support import command, refusal, write

COMMIT = "ab" * 20
CARD = """---
configs:
- {config_name: small, data_files: [{split: train, path: small/train-*}, {split: test, path: small/test-*}]}
- {config_name: large, data_files: [{split: train, path: large/train-*}]}
---
"""


def published(rows):
    features = {"size": datasets.Value("float64"), "label": datasets.ClassLabel(names=["cat", "dog"])}
    table = {"size": [row**0.5 for row in range(rows)], "label": [row % 2 for row in range(rows)]}
    datasets.Dataset.from_dict(table, datasets.Features(features)).to_parquet("rows.parquet")
    return Path("rows.parquet").read_bytes()


@pytest.fixture
def hub(tmp_path):
    """The environment of a process that uses it. It has the one set zoo/pets."""
    files = {"README.md": CARD.encode()}
    for name, rows in {"small/train": 20, "small/test": 6, "large/train": 50}.items():
        files[f"{name}-00000-of-00001.parquet"] = published(rows)
    entries = [{"type": "file", "path": name, "size": len(own), "oid": "0" * 40} for name, own in files.items()]
    entries += [{"type": "directory", "path": name, "oid": "0" * 40} for name in ("small", "large")]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            path, asked = unquote(url.path), unquote(self.rfile.read(int(self.headers["Content-Length"] or 0)))
            if "/zoo/pets" not in path:
                return self.answer(None, "RepoNotFound")
            if found := re.search(r"/resolve/\w+/(.*)", path):
                return self.answer(files.get(found[1]))
            content = {"id": "zoo/pets", "sha": COMMIT}
            if found := re.search(r"/tree/\w+/?(.*)", path):
                content = [own for own in entries if os.path.dirname(own["path"]) == found[1]]
            elif "/paths-info/" in path:
                content = [own for own in entries if f"paths={own['path']}&" in asked]
            return self.answer(json.dumps(content).encode())

        do_HEAD = do_POST = do_GET

        def answer(self, content, error="EntryNotFound"):
            self.send_response(200 if content else 404)
            headers = {"X-Repo-Commit": COMMIT, "Content-Length": len(content or b"")}
            headers |= {"ETag": sha256(content).hexdigest()} if content else {"X-Error-Code": error}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            if content and self.command != "HEAD":
                self.wfile.write(content)

        def log_message(self, *given):
            pass

    # Any look-up of another host is written down, and fails.
    watch = """
        import sys

        def watch(event, given):
            if event == "socket.getaddrinfo" and given[0] != "127.0.0.1":
                open("other-hosts", "a").write(given[0])
                raise OSError

        sys.addaudithook(watch)
    """
    paths = [str(write("site/sitecustomize.py", watch).parent.resolve()), os.environ.get("PYTHONPATH", "")]
    own = {name: value for name, value in os.environ.items() if not re.match("HF_|.*_proxy", name, re.IGNORECASE)}
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield own | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache"), "PYTHONPATH": os.pathsep.join(paths)}
        server.shutdown()


def run_on(source, environment, out="out"):
    write("s.yaml", f"{{data: '{source}', rounds: 1, partition: {{clients: 2}}}}")
    return command("run", "s.yaml", "--out", out, env=environment)


@pytest.mark.slow
def test_a_configuration_is_read_with_its_splits_and_class_names(hub):
    assert (ended := run_on("hf://zoo/pets/small", hub)).returncode == 0, ended.stderr
    finished = fedsim.load("out")
    assert finished.clients[["train_rows", "test_rows"]].sum().tolist() == [20, 6]
    assert finished.preparation.classes == ["cat", "dog"]


@pytest.mark.slow
def test_no_host_but_the_hub_is_contacted(hub):
    assert run_on("hf://zoo/pets/large", hub).returncode == 0
    assert not Path("other-hosts").exists()


@pytest.mark.slow
def test_a_set_in_the_cache_needs_no_hub(hub):
    run_on("hf://zoo/pets/large", hub)
    run_on("hf://zoo/pets/large", hub | {"HF_HUB_OFFLINE": "1"}, "offline")
    assert fedsim.load("offline").model_sha256 == fedsim.load("out").model_sha256


@pytest.mark.slow
@pytest.mark.parametrize(("source", "cause"), [("hf://zoo/pets", "['small', 'large']"), ("hf://zoo/cats", "exist")])
def test_a_set_that_cannot_be_loaded_is_one_error(source, cause, hub):
    ended = run_on(source, hub)
    assert ended.returncode == 2 and f"{source}: it cannot be loaded" in ended.stderr and cause in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_name_without_the_prefix_is_only_a_path(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *given, **options: pytest.fail("it looked for a host"))
    assert "Correct the path, or write hf://zoo/pets for a data set on the Hugging" in refusal(data="zoo/pets")


def test_an_address_needs_an_owner():
    assert "'hf://pets' names no data set. Write hf://owner/name" in refusal(data="hf://pets")
