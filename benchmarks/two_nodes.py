"""A Ray cluster of two nodes on this machine, in a network of its own. The tests use it too."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "isolated"),
]
"""Put before a command, it leaves that only loopback, and ends every process that the command has started."""


def why_not_isolated() -> str | None:
    if not (shutil.which("unshare") and shutil.which("ip")):
        return "Ray runs only in a network namespace, which needs Linux, unshare and iproute2"
    tried = subprocess.run([*ISOLATED, "true"], capture_output=True, text=True)
    return f"Ray runs only in a network namespace: {tried.stderr.strip()}" if tried.returncode else None


@contextmanager
def two_nodes(store_bytes: int = 200 * 1024**2) -> Iterator[Any]:
    """Each node has one CPU and an object store of its own."""
    from ray.cluster_utils import Cluster

    from fedsim.runtimes.ray.cluster import NO_PROBED_RESOURCES, keeping_private

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, keeping_private():
        os.environ["RAY_TMPDIR"] = folder
        cluster = Cluster(enable_token_auth=False)
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, object_store_memory=store_bytes, resources=dict(NO_PROBED_RESOURCES))
            yield cluster
        finally:
            cluster.shutdown()
