"""Shared data, and a real two-node Slurm cluster."""

import os
import shutil
import subprocess
from pathlib import Path

# As the command does before it loads torch: spinning threads slow everything severalfold where workers share cores.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

import pytest
from helpers import ROOT, TINY, cli, local_slurm
from hypothesis import HealthCheck, settings

from detector.data.demo import write_shapes
from detector.model.weights import find_weights

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("DETECTOR_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"Skipped, where every test must run: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ.update(DETECTOR_CACHE=str(home / "cache"), XDG_STATE_HOME=str(home / "state"))
    os.environ.pop("DETECTOR_PROFILE", None)
    # Otherwise each of the hundred child processes may compile torch anew, which doubles its start-up.
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(home / "bytecode"))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("DETECTOR_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "voc-mini").is_dir():
        pytest.skip("no real data: set DETECTOR_TEST_DATA to the folder with voc-mini, bccd and oracles")
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "shapes"
    write_shapes(folder, {"train": 40, "val": 20, "test": 20})
    find_weights("resnet18", None)  # jobs and sweeps run offline
    return folder


@pytest.fixture
def own_shapes(shapes, tmp_path):
    """A copy that a test may change."""
    return Path(shutil.copytree(shapes, tmp_path / "shapes"))


@pytest.fixture(scope="session")
def trained(shapes, tmp_path_factory, private_folders):
    """A finished run that has learned something. Tests only read it."""
    run = tmp_path_factory.mktemp("runs") / "trained"
    assert cli("train", "--data", shapes, *TINY, "--image-size", 128, "--epochs", 12, "--out", run).code == 0
    return run


@pytest.fixture(scope="session")
def slurm_cluster():
    with local_slurm() as configuration:
        yield configuration


@pytest.fixture
def slurm(slurm_cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm_cluster)
    yield
    subprocess.run("squeue -h -o %A | xargs -r scancel", shell=True, check=True)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 190 MB."""
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=190m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs root to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture(scope="session")
def offline():
    """A command prefix that joins one loopback-only namespace, as programs on one offline node share it."""
    tool = ROOT / "tests/tools/loopback-only"
    if not shutil.which("nsenter") or subprocess.run([tool, "true"], capture_output=True).returncode:
        pytest.skip("needs root and iproute2, to keep Ray on loopback")
    with subprocess.Popen([tool, "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
