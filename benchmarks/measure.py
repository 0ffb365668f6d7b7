"""Running `detector` as a user would, with its wall time and peak memory."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

DETECTOR = [sys.executable, "-P", "-m", "jobs"]


@dataclass(frozen=True)
class Measured:
    seconds: float
    gigabytes: float  # peak resident memory of its largest process
    output: str

    def json(self) -> Any:
        return json.loads(self.output)

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB"


def measure(*command: object) -> Measured:
    started = time.monotonic()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    return Measured(time.monotonic() - started, usage.ru_maxrss * 1024 / 1e9, output)


def detector(*arguments: object) -> Measured:
    return measure(*DETECTOR, *arguments)
