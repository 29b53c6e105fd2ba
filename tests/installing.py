"""What `pip install` of the wheel gives, made with no network from the packages that the tests have."""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def plain_packages(*extras):
    """The names of all that fedsim's own requirements bring, with those of some extras."""
    listed = PROJECT["dependencies"] + [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
    seen, waiting = set(), list(map(Requirement, listed))
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        for extra in {"", *wanted.extras} - {extra for known, extra in seen if known == name}:
            seen.add((name, extra))
            further = map(Requirement, distribution(name).requires or ())
            waiting += [each for each in further if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def install_wheel(folder, *extras):
    """The `bin` of a new environment with the wheel, and links to those packages and no others."""
    venv.create(environment := folder / "environment", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(environment)}))
    for installed in map(distribution, plain_packages(*extras)):
        for name in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(installed.locate_file(name))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-w", "-o", folder, ROOT], check=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    subprocess.run([*pip, "install", "--no-index", *folder.glob("*.whl")], check=True)
    return environment / "bin"
