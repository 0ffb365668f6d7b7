"""`detector status`."""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from detector.runs.folder import RunFolder
from detector.runs.register import recent_runs
from jobs.flags import parse
from jobs.output import print_json, shown, table
from jobs.runs import run_state


@dataclass(frozen=True)
class StatusFlags:
    """Show how a run is doing, or list recent runs."""

    run: tyro.conf.Positional[str | None] = None
    """The run folder."""
    json: bool = False
    """Print JSON."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(StatusFlags, "status", arguments)
    if flags.run is None:
        return _list(flags.json)
    run = RunFolder.existing(flags.run)
    state = run_state(run)
    if flags.json:
        print_json(vars(state))
        return 0
    job = f", job {state.job_id}, {state.restarts} restarts" if state.job_id else ""
    steps = f", step {state.step} of {state.total_steps}" if state.total_steps else ""
    print(f"{state.state}{steps}{job}\n{state.message}".strip())
    if not state.is_active and state.state != "finished":
        print(f"Continue with: detector resume {shown(run.path)}")
    return 0


def _list(as_json: bool) -> int:
    states = {run.path: run_state(run) for run in recent_runs()}
    if as_json:
        print_json([{"run": str(path), **vars(state)} for path, state in states.items()])
    elif states:
        rows = [
            [shown(path), each.state, f"{each.step}/{each.total_steps}", each.job_id, each.restarts]
            for path, each in states.items()
        ]
        print(table([["run", "state", "step", "job", "restarts"], *rows]))
    else:
        print("No runs yet. Try: detector train --data demo")
    return 0
