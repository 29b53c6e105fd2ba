import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from installing import PROJECT, plain_packages
from support import ROOT


def call(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_installed(requirement):
    """Install without dependencies, and run with only that copy and the libraries on the path."""
    call("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site", requirement)
    site = Path("site").resolve()
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "fedsim"}
    Path("empty").mkdir()
    # -S skips the .pth file of the editable install.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")])}
    return call(
        "-S", site / "bin/fedsim", "run", "noniid", "rounds=2", "strategy=scaffold", cwd="empty", env=environment
    )


def test_a_wheel_built_from_the_sdist_runs_in_an_empty_folder():
    call("-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    (wheel,) = Path("dist").glob("*.whl")
    sources = {
        f"fedsim/{path.relative_to(ROOT).as_posix()}"
        for folder in ("strategies", "clients", "scenarios")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".yaml")
    }
    assert sources | {"fedsim/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
    assert run_installed(wheel).startswith("Finished 2 rounds")


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
@pytest.mark.slow
def test_a_git_url_runs_in_an_empty_folder():
    assert run_installed(f"git+{ROOT.as_uri()}").startswith("Finished 2 rounds")


def test_a_plain_install_brings_no_extra_and_all_else_that_the_source_imports():
    extras = {extra: wanted for extra, wanted in PROJECT["optional-dependencies"].items() if extra != "dev"}
    optional = {canonicalize_name(Requirement(line).name) for wanted in extras.values() for line in wanted}
    plain, homes = plain_packages(), packages_distributions()
    assert "ray" in optional and not optional & plain
    sources = [path for folder in ("fedsim", "strategies", "clients") for path in (ROOT / folder).rglob("*.py")]
    code = "".join(path.read_text("utf-8") for path in sources)
    imported = set(
        re.findall(r"^ *(?:from (?=[\w.]+ import )|import (?=[\w.]+(?: as \w+)?$))(\w+)", code, re.MULTILINE)
    )
    for module in imported - sys.stdlib_module_names - {"fedsim"}:
        assert set(map(canonicalize_name, homes[module])) & (plain | optional), module
