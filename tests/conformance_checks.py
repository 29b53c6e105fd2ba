"""The conformance checks as parameters, for options that cannot afford them all in the default run."""

import pytest

from fedsim.testing import CHECKS


def conformance_checks(*quick):
    return [check if check in quick else pytest.param(check, marks=pytest.mark.slow) for check in CHECKS]
