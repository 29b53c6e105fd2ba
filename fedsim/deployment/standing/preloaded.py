"""What most studies need, imported once by the process from which theirs are forked. Each would take seconds."""

import gc
from importlib import import_module

from fedsim.common.quiet_opacus import opacus

gc.disable()
for _name in (
    "fedsim.cli.main",  # a forked process runs the command's own script again
    "fedsim.deployment.rehearsal",
    "fedsim.deployment.standing.site_process",
    "fedsim.deployment.standing.study_run",
    "scipy.optimize",
    "torch._dynamo",  # by torch's optimisers
):
    import_module(_name)
opacus()
gc.freeze()  # else a collection would copy every page that the processes share
gc.enable()
