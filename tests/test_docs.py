"""The manual's commands, run as they are written on small data; and the installed package."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, TINY, cli, local_slurm, spawn, until

from detector import Task

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TRAINS = ("train", "submit", "sweep")


def blocks(language, *names):
    texts = [page.read_text() for name in names for page in PAGES if page.stem == name]
    return [block for text in texts for block in re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)]


def commands(shapes, *names):
    """With the placeholders filled in, and runs made small."""
    places = {"DATA": shapes, "IMAGES": shapes / "JPEGImages/test0001.jpg", "CLASS": "circle"}
    for line in "".join(blocks("sh", *names)).replace("\\\n", "").splitlines():
        words = [str(places.get(word, word)) for word in shlex.split(line.partition(" > ")[0], comments=True)]
        if words[0] == "python":
            words = ["detector", Path(words[1]).stem, *words[2:]]
        if words[0] == "detector":
            small = TINY[2:] if ".py:own_backbone" in line else TINY
            yield words[1:] + list(small) * (words[1] in TRAINS)


@pytest.fixture(autouse=True)
def examples(in_scratch_folder, monkeypatch):
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.syspath_prepend(Path.cwd())


def run_without_cluster(shapes, *names):
    ran = [words for words in commands(shapes, *names) if words[0] not in ("submit", "sweep")]
    for words in ran:
        result = cli(*words)
        assert result.code == 0, (words, result.err)
    return ran


def test_the_commands_that_need_no_cluster(shapes):
    assert len(run_without_cluster(shapes, "README", "data", "tasks", "runs", "predicting", "settings")) > 15
    for code in blocks("python", "python"):
        image = shapes / "JPEGImages/test0001.jpg"
        exec(re.sub('"IMAGES?"', repr(str(image)), code).replace("DATA", str(shapes)), {})


def test_the_commands_of_extending(shapes):
    assert len(run_without_cluster(shapes, "extending")) > 5
    # test_own_code.py runs such a sweep.
    (sweep,) = (words for words in commands(shapes, "extending") if words[0] == "sweep")
    assert "#SBATCH" in cli(*sweep, "--profile", "aimos-npl", "--dry-run").out


def test_the_task_contract_is_written_down():
    page = (ROOT / "docs/extending.md").read_text()
    assert not [name for name in vars(Task) if not name.startswith("_") and f"`{name}" not in page]
    assert all(len(path.read_text().splitlines()) < 60 for path in ROOT.glob("examples/*.py"))


def test_the_cluster_guides_commands(slurm, shapes):
    for words in commands(shapes, "cluster"):
        result = cli(*words)
        assert result.code == 0, (words, result.err)
    Path("profile.toml").write_text(blocks("toml", "cluster")[0])
    assert "--gres=gpu:a100:1" in cli("submit", "--profile", "profile.toml", "--dry-run").out


def test_the_commands_of_sweeps_torchrun_and_tensorboard(offline, shapes):
    sweeps = [words for words in commands(shapes, "sweeps") if words[0] == "sweep"]
    assert len(sweeps) == 3
    with local_slurm(offline) as configuration:
        environment = os.environ | {"SLURM_CONF": configuration}
        for words in sweeps:
            process = spawn(*words, "--trials", 2, "--concurrent", 1, before=offline, env=environment)
            output = process.communicate()[0]
            assert process.returncode == 0, output
            assert "Best: trial" in output, output

    def program(name):
        (line,) = (line for line in "".join(blocks("sh", "README", "runs")).splitlines() if line.startswith(name))
        return [
            *offline,
            f"{sysconfig.get_path('scripts')}/{name}",
            *shlex.split(line.replace("DATA", str(shapes)))[1:],
        ]

    subprocess.run([*program("torchrun"), *TINY], check=True)
    assert "2 ranks" in Path("runs/two/log.txt").read_text()
    fetch = "import urllib.request as web; print(web.urlopen('http://localhost:6006/data/runs').read())"
    with subprocess.Popen(program("tensorboard")) as board:
        try:
            until(
                lambda: (
                    b"sweep/tensorboard/001"
                    in subprocess.run([*offline, sys.executable, "-c", fetch], capture_output=True).stdout
                ),
                seconds=90,
            )
        finally:
            board.terminate()


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, offline, shapes, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    for name in ("detector", "slurm", "jobs", "detector_cli.py", "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, project / name)
    venv.create(tmp_path / "venv")
    python, pip = tmp_path / "venv/bin/python", [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", project], check=True)
        (wanted,) = tmp_path.glob("*.whl")
    else:
        subprocess.run(
            "git init -q && git add . && git -c user.name=test -c user.email= commit -qm test",
            shell=True,
            cwd=project,
            check=True,
        )
        wanted = f"git+{project.as_uri()}"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", wanted], check=True)
    shutil.rmtree(project)
    # The libraries are borrowed, to save gigabytes. A path in a .pth file does not bring the editable install along.
    next(tmp_path.glob("venv/lib/*/site-packages")).joinpath("libraries.pth").write_text(sysconfig.get_path("purelib"))
    Path("slurm").mkdir()
    for mine in ("jobs.py", "slurm/__init__.py"):
        Path(mine).write_text("raise SystemExit('shadowed')")

    with local_slurm(offline) as configuration:
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {
            "SLURM_CONF": configuration
        }

        def run(*arguments):
            command = [*offline, tmp_path / "venv/bin/detector", *map(str, arguments)]
            return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout

        common = ("--recipe", "classic-multilabel", "--data", shapes, *TINY)
        assert "Validation map" in run("train", *common, "--out", "here")
        if source == "wheel":  # pip builds this same wheel from a git URL, and these two are slow
            assert "Validation map" in run("submit", *common, "--profile", "default", "--partition", "gpu", "--wait")
            assert "Best: trial" in run("sweep", *common, "--space", "seed=1")
        assert "circle" in run("predict", "here", shapes / "JPEGImages/test0001.jpg", "--min-score", 0)
