"""What the commands print."""

import json
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from detector.utils.files import as_text

_MOST_NOTES, _LONGEST_NOTE = 10, 400


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def shown(path: str | Path) -> str:
    """A path as one would type it here."""
    path = Path(path).absolute()
    return shlex.quote(as_text(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)))


def cell(value: Any) -> str:
    text = "-" if value is None else f"{value:.3f}" if isinstance(value, float) else as_text(str(value))
    return "".join(character if character.isprintable() else " " for character in text)


def table(rows: Iterable[Sequence[Any]]) -> str:
    texts = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in texts)


def metrics_text(metrics: dict[str, Any]) -> str:
    per_class = metrics.get("per_class", {})
    by_class = [
        ["class", *next(iter(per_class.values()), {})],
        *([name, *each.values()] for name, each in per_class.items()),
    ]
    overall = [[name, value] for name, value in metrics.items() if not isinstance(value, dict | list)]
    boxes = [
        [kind, *map(str, item.values())][:3]
        for kind in ("correct", "wrong", "missed")
        for item in metrics.get(kind, ())
    ]
    parts = (
        table(by_class) if per_class else "",
        table([["verdict", "class", "rectangle"], *boxes]) if boxes else "",
        table(overall),
        notes_text(metrics.get("notes", ()), "--json"),
    )
    return "\n\n".join(filter(None, parts))


def notes_text(notes: Sequence[str], full_list: str) -> str:
    """The first few notes, and where to find them all."""
    lines = [
        f"Note: {cell(note)}"
        if len(note) <= _LONGEST_NOTE
        else f"Note: {cell(note[:_LONGEST_NOTE])}... (see {full_list})"
        for note in notes[:_MOST_NOTES]
    ]
    if len(notes) > _MOST_NOTES:
        lines.append(f"And {len(notes) - _MOST_NOTES} more notes, which {full_list} lists.")
    return "\n".join(lines)
