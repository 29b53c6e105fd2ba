"""The process that `ahead` starts. It draws the figures of one report side by side, and never loads torch."""

import gc
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from fedsim.common.cores import cores


def serve() -> None:
    """If the run is killed, the input ends, and so does this."""
    gc.disable()
    from fedsim.report.charts import Curve, lines
    from fedsim.report.drawing import render

    # The first figure loads the fonts and both backends.
    render(partial(lines, curves=dict.fromkeys("ab", Curve([0, 1], [0, 1])), x="round", y="loss"))
    gc.freeze()
    gc.set_threshold(100_000)  # a figure makes many objects and few cycles
    gc.enable()
    draws = pickle.load(sys.stdin.buffer)
    with ProcessPoolExecutor(max(min(cores(), len(draws)), 1), multiprocessing.get_context("fork")) as pool:
        pickle.dump(list(pool.map(render, draws)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
    os._exit(0)  # it holds nothing, and the run would wait while Python took matplotlib apart
