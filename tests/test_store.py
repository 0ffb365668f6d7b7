"""The feature store harms no file, and outlasts what is done to it."""

import errno
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from helpers import TINY, assert_identical, cli, ok, refused

from detector.data.demo import write_shapes
from detector.features import store as store_module
from detector.features.cache import label, store_folder
from detector.features.store import FeatureStore
from detector.runs.folder import RunFolder
from detector.training.trainer import Trainer

ABOUT = {"backbone": "resnet18", "frozen_stages": 5, "framing": {"size": 64}}
KEY, FEATURES = b"a" * 32, torch.arange(24.0).reshape(1, 2, 3, 4)


def small_store(cache="cache"):
    store = FeatureStore(store_folder(Path(cache), ABOUT))
    label(store.folder, ABOUT)
    store.write([KEY], [[FEATURES]])
    return store


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (0, 0))
    return {folder / name: text.encode() for name, text in files.items()}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A folder with data, a finished run on it, and that run's cache."""
    folder = tmp_path_factory.mktemp("first")
    write_shapes(folder / "data", {"train": 16, "val": 4})
    ok("train", "--data", folder / "data", *TINY, "--cache", folder / "cache", "--out", folder / "run")
    return folder


@pytest.fixture
def train(first):
    """The same run's command, with a copy of its cache."""
    shutil.copytree(first / "cache", "cache")
    return ("train", "--data", first / "data", *TINY, "--cache", "cache", "--out", "run")


@contextmanager
def read_only(folder):
    if subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], capture_output=True).returncode:
        pytest.skip("needs root to mount a folder read-only")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_store_keeps_its_name():
    assert store_folder(Path("cache"), ABOUT) == Path("cache/features/c91611bbbb78a02607c1")


@pytest.mark.parametrize("about", ['{"name": "mine"}', "[1]", "not JSON", "[" * 9999, None], ids=range(5))
def test_a_strangers_folder_is_neither_listed_nor_pruned(about):
    store = small_store()
    about = about or (store.folder / "about.json").read_text()
    files = {f"{name}/{file}": about for name in ("mine", "0" * 20) for file in ("about.json", "model.safetensors")}
    theirs = put(store.folder.parent, files)
    assert [Path(row["folder"]).name for row in cli("cache", "--cache", "cache", "--json").json()] == [
        store.folder.name
    ]
    ok("cache", "prune", "--cache", "cache")
    assert contents("cache") == theirs
    assert not store.folder.exists()


def test_a_strangers_files_in_a_store_outlive_a_scan_and_a_prune():
    store = small_store()
    names = ("model.safetensors", ".download.partial", "notes.txt", "users/list.txt", "users/more/list.txt")
    theirs = put(store.folder, dict.fromkeys(names, "mine"))
    (abandoned,) = put(store.folder, {f".{'0' * 32}.partial": "half a shard"})
    label(store.folder, ABOUT)
    store.scan()
    assert not abandoned.exists()
    assert cli("cache", "--cache", "cache", "--json").json()[0]["bytes"] == store.path_of(KEY).stat().st_size
    assert cli("cache", "prune", "--cache", "cache", "--json").json() == []
    assert contents("cache") == theirs


def fail_with(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    "cause",
    [*(OSError(code, os.strerror(code)) for code in (errno.EACCES, errno.EMFILE, errno.EIO)), MemoryError(), None],
)
@pytest.mark.parametrize("reported", [FileNotFoundError(), store_module.SafetensorError(), RuntimeError("no mmap")])
def test_a_shard_that_merely_does_not_open_is_kept(reported, cause, monkeypatch):
    store = small_store()
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "safe_open", fail_with(reported))
        if cause:
            patch.setattr(Path, "read_bytes", fail_with(cause))
        store.scan()
    assert list(store.unreadable) == [store.shard_path([KEY])]
    store.scan()
    assert torch.equal(store.read(KEY)[0], FEATURES)


@pytest.mark.parametrize("length", [0, 4, 20, -1])
def test_a_damaged_shard_is_deleted(length):
    store = small_store()
    shard = store.shard_path([KEY])
    shard.write_bytes(shard.read_bytes()[:length])
    store.scan()
    assert not shard.exists()


def test_a_run_names_the_shard_that_it_may_not_read(train, monkeypatch):
    before, shard, read_bytes = contents("cache/features"), min(Path().glob("cache/*/*/*.safetensors")), Path.read_bytes
    safe_open, denied = store_module.safe_open, fail_with(PermissionError(errno.EACCES, "Permission denied"))
    with monkeypatch.context() as patch:
        patch.setattr(
            store_module, "safe_open", lambda name, *rest: (denied if shard.name in name else safe_open)(name, *rest)
        )
        patch.setattr(Path, "read_bytes", lambda path: denied() if path.name == shard.name else read_bytes(path))
        assert f"{shard.name}: permission denied. Make it readable" in refused(*train)
    assert contents("cache/features") == before


def test_a_cache_may_have_a_latin_1_name():
    cache = os.fsdecode(b"donn\xe9es")
    store = small_store(cache)
    store.scan()
    assert torch.equal(store.read(KEY)[0], FEATURES)
    assert "donn%E9es holds" in ok("cache", "--cache", cache).out


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_outlives_its_store(first, train, workers, monkeypatch):
    fit = Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda *arguments: shutil.rmtree("cache") or fit(*arguments))
    said = ok(*train, "--workers", workers).err
    assert_identical(first / "run", "run")
    assert workers or said.count("Going on from the images") == 1


def test_a_store_deleted_while_it_fills_is_filled_again(first, train, monkeypatch):
    shutil.rmtree("cache")
    write, written = FeatureStore.write, []

    def write_and_delete(store, *shard):
        written.append(write(store, *shard))
        if len(written) == 2:
            shutil.rmtree("cache")
            raise FileNotFoundError

    monkeypatch.setattr(FeatureStore, "write", write_and_delete)
    ok(*train)
    assert_identical(first / "run", "run")
    assert len(cli("cache", "--cache", "cache", "--json").json()) == 1


def test_a_read_only_cache_serves_what_it_holds(first, train):
    with read_only("cache"):
        assert "all are in the store" in ok(*train).err
        assert len(cli("cache", "--cache", "cache", "--json").json()) == 1
        said = refused(*train, "--image-size", 32, "--out", "other")
    assert_identical(first / "run", "run")
    assert "lacks the features of 36 views, and cannot be written: read-only file system" in said


def test_a_short_jpeg_is_noted(first):
    image = Path(shutil.copytree(first / "data", "data"), "JPEGImages/train0001.jpg")
    image.write_bytes(image.read_bytes()[:-20])
    said = ok("train", "--data", "data", *TINY, "--epochs", 1, "--out", "run").err
    assert "train0001.jpg: the file lacks its last bytes" in said
    assert "train0001.jpg: the file lacks its last bytes" in Path("run/log.txt").read_text()


def test_a_run_may_have_latin_1_paths(first):
    data, cache = (os.fsdecode(name) for name in (b"donn\xe9es", b"m\xe9moire"))
    image = Path(shutil.copytree(first / "data", data), "JPEGImages/train0001.jpg")
    image.write_bytes(image.read_bytes()[:-20])  # so that a note names the path
    ok("train", "--data", data, *TINY, "--epochs", 1, "--cache", cache)
    (run,) = Path("runs").iterdir()
    settings = RunFolder(run).settings()
    assert (settings.data, settings.cache) == ((os.path.abspath(data),), os.path.abspath(cache))
    assert cli("evaluate", run, "--json").json()["images"] == 4
    assert "Nothing to do" in ok("train", "--recipe", run / "config.toml", "--out", run).out
    assert "UTF-8" in refused("train", "--data", data, *TINY, "--out", os.fsdecode(b"\xe9t\xe9"))


def test_prune_leaves_a_strangers_files_among_the_reservations():
    files = {"notes.txt": '"mine"', "2024": "a year's notes", "7": "[1]", "12.json": '"mine"', "13/a": '"mine"'}
    theirs = put(Path("cache/queued"), files)
    ok("cache", "prune", "--cache", "cache")
    assert contents("cache") == theirs
