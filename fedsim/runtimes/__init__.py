"""Where the clients' work happens. Each runtime is a function that hosts the round loop."""

from fedsim.registry import Entry

DEPLOYMENT = "deployment"
"""It gives a `Coordinator`, because its server has no rows."""
RAY = "ray"

RUNTIMES = {
    "local": Entry("fedsim.runtimes.local:host", "This process, with many clients trained as one batch"),
    "flower": Entry("fedsim.runtimes.flower:host", "A Flower ServerApp and ClientApp that exchange messages"),
    RAY: Entry("fedsim.runtimes.ray.runtime:host", "Worker processes on a Ray cluster, or on this machine"),
    DEPLOYMENT: Entry("fedsim.deployment.rehearsal:rehearsing", "A rehearsal of `fedsim deploy` on loopback"),
}
