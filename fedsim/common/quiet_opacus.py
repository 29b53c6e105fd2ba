"""Importing Opacus, which is slow and configures the root logger of whatever program it is in."""

import logging
from functools import cache
from typing import Any


@cache
def opacus() -> Any:
    placeholder = logging.NullHandler()  # basicConfig leaves a logger alone that has a handler
    logging.root.addHandler(placeholder)
    try:
        import opacus as package
        import opacus.accountants.analysis.prv
    finally:
        logging.root.removeHandler(placeholder)
    return package
