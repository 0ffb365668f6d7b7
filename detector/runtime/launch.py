"""Starting ranks on this machine."""

import multiprocessing
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from detector.runtime.context import RankContext
from detector.utils.errors import Stopped, TrainingError, UserError
from detector.utils.garbage import collect_garbage_rarely
from detector.utils.signals import shielded_children, stop_on_signals

T = TypeVar("T")


def launch(work: Callable[[RankContext], T], procs: int, **context: Any) -> T:
    """Run `work` as this process's rank under torchrun, or on `procs` ranks here. Returns the first rank's result."""
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if under_torchrun:
        names = {"rank": "RANK", "ranks": "WORLD_SIZE", "local_rank": "LOCAL_RANK", "local_ranks": "LOCAL_WORLD_SIZE"}
        context |= {name: int(os.environ[variable]) for name, variable in names.items()}
    # A caller with its own `should_stop` handles the signals, and would miss one that we took.
    with nullcontext(context.pop("should_stop")) if "should_stop" in context else stop_on_signals() as should_stop:
        if procs > 1 and not under_torchrun:
            return _spawn(work, procs, should_stop, context)
        return work(RankContext(should_stop=should_stop, **context))


def _spawn(work: Callable[[RankContext], T], procs: int, should_stop: Callable[[], bool], context: dict[str, Any]) -> T:
    spawner, on_epoch = multiprocessing.get_context("spawn"), context.pop("on_epoch", None)
    stop = spawner.RawValue("b", 0)
    resource_tracker.ensure_running()  # starting it later would lift the children's shield
    with tempfile.TemporaryDirectory() as folder:
        context |= {"ranks": procs, "local_ranks": procs, "rendezvous": f"file://{folder}/ranks"}
        ranks = {}
        try:
            for rank in range(procs):
                ours, theirs = spawner.Pipe()
                process = spawner.Process(
                    target=_rank, args=(work, context | {"rank": rank, "local_rank": rank}, stop, theirs)
                )
                with shielded_children():
                    process.start()
                theirs.close()
                ranks[ours] = (rank, process)
            outcomes: dict[int, Any] = {}
            while len(outcomes) < procs:
                stop.value = should_stop()
                for pipe in wait([pipe for pipe, (rank, _) in ranks.items() if rank not in outcomes], timeout=0.05):
                    assert isinstance(pipe, Connection)
                    kind, value = _receive(pipe, *ranks[pipe])
                    if kind == "epoch":
                        if on_epoch:
                            on_epoch(value)
                        stop.value = should_stop()  # which the epoch may have changed
                        pipe.send(None)
                    elif kind == "error":
                        raise value
                    else:
                        outcomes[ranks[pipe][0]] = value
        finally:
            for _, process in ranks.values():
                process.kill()
                process.join()
    if isinstance(outcomes[0], Stopped):
        raise outcomes[0]
    return outcomes[0]


def _receive(pipe: Connection, rank: int, process: Any) -> tuple[str, Any]:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        process.join()
        message = f"Rank {rank} died with exit code {process.exitcode}."
        if process.exitcode == -9:
            message += " The system may have run out of memory: raise --accumulate or lower --procs."
        raise TrainingError(message) from None


def _rank(work: Callable[[RankContext], Any], context: dict[str, Any], stop: Any, pipe: Connection) -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    def on_epoch(metrics: list[dict[str, Any]]) -> None:
        pipe.send(("epoch", metrics))
        pipe.recv()

    collect_garbage_rarely()
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    message: tuple[str, Any]
    try:
        with stop_on_signals() as signalled:
            message = (
                "done",
                work(RankContext(should_stop=lambda: signalled() or bool(stop.value), on_epoch=on_epoch, **context)),
            )
    except KeyboardInterrupt:
        os._exit(1)
    except Stopped as stopped:
        message = ("done", stopped)
    except (UserError, TrainingError, OSError) as error:
        message = ("error", error)
    except Exception:
        message = ("error", TrainingError(f"Rank {context['rank']} failed:\n{traceback.format_exc()}"))
    sys.stdout.flush()
    pipe.send(message)
    threading.Event().wait()  # the parent ends all ranks together; leaving first would fail the others
