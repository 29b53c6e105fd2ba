"""No key and no patient's file gets into an image or into git."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fedsim.deployment import issuing

from deploying import make_kits, write_rows
from support import ROOT, write

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the image's commands are GNU's")
SECRET = "a planted record, born 1961"
IN_THE_CLONE = ["patients.csv", "site.key", "exports/notes.py", ".git/config", "examples/rows.xlsx"]
IN_THE_PACKAGE = [
    *("fedsim/data/patients.csv", "fedsim/deployment/templates/site.key", "fedsim/.env", "strategies/notes.md"),
    *("clients/rows.json", "scenarios/rows.parquet", "scenarios/out/scenario.yaml"),
    *("fedsim/north/kit.json", "fedsim/north/files/own.py"),
]


def git(*arguments, folder="."):
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=True).stdout


def tracked():
    return [name for name in git("ls-files", folder=ROOT).splitlines() if not name.startswith("tests/")]


def clone_with(strays):
    for name in tracked():
        Path("clone", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("clone", name), follow_symlinks=False)
    for name in strays:
        write(Path("clone", name), SECRET)


def build_image(dockerfile):
    """Follow a Dockerfile without Docker. What it copies goes to `layers`, and what it mounts goes to `mounts`.

    In place of `pip install`, the wheel is built into `wheels`.
    """
    here = Path.cwd()
    build = f'"{sys.executable}" -m build --no-isolation --wheel --outdir "{here}/wheels"'

    def place(source, target):
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cp", "-a", f"clone/{source}", target], check=True)

    for line in dockerfile.read_text().replace("\\\n", " ").splitlines():
        word, _, rest = line.partition(" ")
        if word in ("COPY", "ADD"):
            *_, source, target = rest.split()
            place(source, Path(f"layers{target}"))
        elif word == "RUN" and "--mount" in rest:
            for source, target in re.findall(r"--mount=from=fedsim,source=(\S+),target=(\S+)", rest):
                place(source, Path(f"mounts{target}"))
            script = re.sub(r"--mount=\S+", "", rest).replace("/clone", f'"{here}/mounts/clone"')
            Path("layers/tmp").mkdir(parents=True, exist_ok=True)
            command = ["sh", "-c", script.replace("pip install --no-cache-dir", build)]
            subprocess.run(command, env=os.environ | {"TMPDIR": f"{here}/layers/tmp"}, check=True)


def holding_the_secret(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@on_linux
def test_the_image_has_the_whole_package_and_nothing_else():
    clone_with(IN_THE_CLONE + IN_THE_PACKAGE)
    build_image(make_kits() / "sites/a/Dockerfile")
    assert holding_the_secret("layers") == []
    (wheel,) = Path("wheels").glob("*.whl")
    package = {
        f"fedsim/{name.removeprefix('fedsim/')}"
        for name in tracked()
        if name.startswith(("fedsim/", "strategies/", "clients/", "scenarios/")) and not (ROOT / name).is_symlink()
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == package


@on_linux
def test_the_builder_is_not_shown_the_rest_of_the_clone():
    clone_with(IN_THE_CLONE)
    build_image(make_kits() / "server/Dockerfile")
    assert holding_the_secret("mounts") + holding_the_secret("layers") == []


def test_no_stray_file_gets_into_an_sdist_or_a_wheel():
    clone_with([name for name in IN_THE_CLONE + IN_THE_PACKAGE if not name.endswith("/own.py")])
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-s", "-w", "-o", "dist", "clone"], check=True)
    shutil.unpack_archive(*Path("dist").glob("*.tar.gz"), "sdist")
    shutil.unpack_archive(*Path("dist").glob("*.whl"), "wheel", "zip")
    assert holding_the_secret("sdist") + holding_the_secret("wheel") == []


def added_by_git(folder):
    git("init", folder=folder)
    return git("-c", f"core.excludesFile={os.devnull}", "add", "--all", "--dry-run", folder=folder)


def test_git_ignores_the_kits_under_any_name():
    kits = make_kits(out="project/federation")
    write(kits / "run/summary.json", "{}")  # where the server's README puts the run
    assert added_by_git("project") == ""


@pytest.mark.parametrize("name", ["authority", "server", "sites/a", "sites/later"])
def test_a_kit_ignores_itself_wherever_it_is_copied(name):
    issuing.add_site(kits := make_kits(), "later")
    shutil.copytree(kits / name, "elsewhere/kit")
    write_rows("elsewhere/kit/rows")
    assert added_by_git("elsewhere") == ""


@pytest.mark.parametrize("name", ["kits/sites/a/rows.csv", "examples/site.key"])
def test_the_clone_ignores_kits_and_keys(name):
    write(Path("clone", name), SECRET)
    shutil.copy(ROOT / ".gitignore", "clone")
    assert added_by_git("clone") == "add '.gitignore'\n"
