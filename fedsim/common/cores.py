"""How much of the machine is ours."""

import os


def cores() -> int:
    """The cores that this run may use. Job schedulers grant theirs through affinity or OMP_NUM_THREADS."""
    granted = os.environ.get("OMP_NUM_THREADS", "")
    if granted.isdecimal() and int(granted):
        return int(granted)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
