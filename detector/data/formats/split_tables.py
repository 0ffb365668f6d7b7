"""Splits that are given as a CSV table or a JSON file of image names, with no boxes."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import dropwhile

from detector.data.formats import tables
from detector.data.formats.annotations import Reading
from detector.data.formats.layout import Layout, image_stem, loose, stem
from detector.data.formats.split_names import SplitNames, looks_like_split
from detector.data.images import is_image
from detector.utils.files import beginning, parse_file

_NAMES_IN_JSON = re.compile(rb'"(?:train|val|test)\w*"\s*:\s*\[\s*"|^\W*\[\s*"', re.IGNORECASE)


def split_tables(layout: Layout, reading: Reading, names: SplitNames) -> dict[tuple[str, str], list[str]]:
    """The names in each such file, by its path and the title that it gives them."""
    others = {each.source for each in reading.annotations} | tables.files(layout).keys()
    paths = [path for path in layout.ending(".csv", ".tsv", ".json") if path not in others]
    known = {loose(each.id) for each in reading.annotations} if paths else set()

    def is_known(name: str) -> bool:
        return loose(image_stem(name)) in known

    found: dict[tuple[str, str], list[str]] = {}
    for path in paths:
        if path.lower().endswith(".json"):
            lists = _json_lists(path) if _NAMES_IN_JSON.search(beginning(path)) else {}
        else:
            lists = _csv_lists(path, is_known)
        if any(names.of(title) or looks_like_split(title) for title in lists):
            found |= {(path, title): lines for title, lines in lists.items() if title and any(map(is_known, lines))}
    return found


def _json_lists(path: str) -> dict[str, list[str]]:
    content = parse_file(path, json.loads)
    lists = content if isinstance(content, dict) else {stem(path): content}
    return {
        title: lines
        for title, lines in lists.items()
        if isinstance(lines, list) and all(isinstance(line, str) for line in lines)
    }


def _csv_lists(path: str, is_known: Callable[[str], bool]) -> dict[str, list[str]]:
    start = beginning(path).decode("utf-8-sig", "replace").splitlines()[:50]
    delimiter = max(",;\t", key="".join(start).count)

    def cells(lines: list[str]) -> list[list[str]]:
        try:
            return [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter) if any(row)]
        except csv.Error:
            return []

    sample = cells(start)
    headed = (
        (number + 1, at)
        for number, row in enumerate(sample)
        for at, cell in enumerate(row)
        if cell.lower() in ("split", "subset", "set")
    )
    first, split = next(headed, (0, None))
    # A count in a table of something else may equal a bare name, so that needs a table that is plainly a list.
    is_list = split is not None or all(len(row) == 1 for row in sample)
    columns = [
        (not is_image(cell), bool(first) and sample[first - 1][at : at + 1] == [""], at)  # no heading: row numbers
        for row in sample[first:]
        for at, cell in enumerate(row)
        if is_known(cell) and (is_list or is_image(cell))
    ]
    if not columns:
        return {}
    column, lists = min(columns)[2], defaultdict(list)
    rows = (row for row in cells(parse_file(path, str.splitlines))[first:] if len(row) > max(column, split or 0))
    for row in dropwhile(lambda row: not (is_known(row[column]) or is_image(row[column])), rows):
        lists[stem(path) if split is None else row[split]].append(row[column])
    return lists
