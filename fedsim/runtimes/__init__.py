"""Where a request goes, and where the clients' work happens."""

from fedsim.common.registry import DEPLOYMENT, RAY, Entry

RUNTIMES = {
    "local": Entry("fedsim.runtimes.local:LocalRuntime", "This machine, with many clients trained as one batch"),
    "flower": Entry("fedsim.runtimes.flower:FlowerRuntime", "A Flower ClientApp, reached by Flower's messages"),
    RAY: Entry("fedsim.runtimes.ray.runtime:RayRuntime", "Worker processes on a Ray cluster, or on this machine"),
    DEPLOYMENT: Entry("fedsim.deployment.rehearsal:Rehearsal", "A rehearsal of `fedsim deploy` on loopback"),
}
