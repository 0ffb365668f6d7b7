"""A private Ray cluster: on this machine alone, or on the nodes of one allocation."""

import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

from slurm.allocation import Allocation
from slurm.errors import Failed
from slurm.jobfolder import publish

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
_START_SECONDS = 300
_OBJECT_STORE_BYTES = 100 << 20  # only settings and scores pass through it


@dataclass(frozen=True)
class Node:
    """What Ray may use here. Left to itself, it takes the whole host."""

    cpus: int
    gpus: int
    memory: int | None = None
    address: str = "127.0.0.1"


def _environment(token: Path, nodes: int) -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(nodes > 1)),  # 0 keeps Ray on loopback, on Linux too
        "RAY_memory_monitor_refresh_ms": "0",  # it watches the whole host, and would kill our trials for others' use
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    }


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def _daemons(
    node: Node, token: Path, nodes: int, options: list[str], log: Path
) -> Iterator[tuple[Callable[[], None], str]]:
    """Yield a check that Ray is still up, and its folder. Never `ray stop`: that ends other jobs' Ray processes too."""
    root = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="ray", dir=root if len(root) < 25 else "/tmp")  # a socket's path holds 107 bytes
    # Where this file is in the home folder, Ray does not query cloud metadata addresses.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    environment = (
        os.environ
        | _environment(token, nodes)
        | {"HOME": folder, "PYTHONUSERBASE": site.getuserbase(), "RAY_TMPDIR": folder}
    )
    environment.pop("RAY_ADDRESS", None)
    command = [
        *(sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *options),
        *(f"--node-ip-address={node.address}", f"--num-cpus={node.cpus}", f"--num-gpus={node.gpus}"),
        *([f"--memory={node.memory - _OBJECT_STORE_BYTES}"] if node.memory else []),
        *(f"--object-store-memory={_OBJECT_STORE_BYTES}", "--include-log-monitor=false"),
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
    ]
    # Ray inherits this mask. It must outlive a stop signal, until the trials have saved.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        with log.open("a") as output:
            reaper = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("reaper.py")), folder, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                cwd=folder,
                start_new_session=True,
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def check() -> None:
        if reaper.poll() is not None:
            raise Failed(f"Ray ended on {socket.gethostname()}. See {log}.")

    with reaper:
        yield check, folder


def _wait(is_ready: Callable[[], bool], check: Callable[[], None], log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not is_ready():
        check()
        if time.monotonic() > deadline:
            raise Failed(f"Ray was not up on every node within {_START_SECONDS} seconds. See {log}.")
        time.sleep(0.1)


@contextmanager
def head(node: Node, folder: Path, allocation: Allocation | None = None) -> Iterator[None]:
    """Start Ray, wait for the allocation's other nodes, and connect this process.

    `folder` is one that all nodes see.
    """
    nodes, token, log = allocation.nodes if allocation else 1, folder / ".ray-token", folder / "ray.log"
    port, client_port = _free_ports(2)
    options = ["--head", f"--port={port}", f"--ray-client-server-port={client_port}", "--include-dashboard=false"]
    with ExitStack() as stack:
        token.unlink(missing_ok=True)
        token.touch(0o600)
        token.write_text(secrets.token_hex(32))
        stack.callback(token.unlink, missing_ok=True)
        check, ray_folder = stack.enter_context(_daemons(node, token, nodes, options, log))
        os.environ.update(_environment(token, nodes), RAY_TMPDIR=ray_folder)  # read when Ray is imported
        import ray

        _wait(Path(ray_folder, "ray", "ray_current_cluster").exists, check, log)
        if allocation:
            allocation.announce(port)
        handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
        # Ray puts the working folder on its workers' import path, where a user's own jobs.py would shadow ours.
        with chdir(Path(__file__).parent.parent):
            ray.init(
                f"{node.address}:{port}",
                _node_ip_address=node.address,  # no public way says which of a node's addresses is ours
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        stack.callback(ray.shutdown)
        for number, handler in handlers.items():  # ray.init replaces them
            signal.signal(number, handler)
        _wait(lambda: sum(each["Alive"] for each in ray.nodes()) >= nodes, check, log)
        yield


@contextmanager
def dismissing(allocation: Allocation) -> Iterator[None]:
    """Around all of rank 0's work: however it ends, the other nodes stop serving."""
    try:
        yield
    finally:
        publish(allocation.folder.note(allocation.attempt, "dismissed"), b"")


def serve(node: Node, folder: Path, allocation: Allocation) -> None:
    """Lend this node to rank 0's cluster until it is dismissed."""
    while not allocation.has_note("address"):
        if allocation.has_note("dismissed"):
            return
        time.sleep(0.2)
    options = ["--address={}:{}".format(*allocation.find())]
    with _daemons(node, folder / ".ray-token", allocation.nodes, options, folder / f"ray-{allocation.rank}.log") as (
        check,
        _,
    ):
        while not allocation.has_note("dismissed"):
            check()
            time.sleep(0.2)
