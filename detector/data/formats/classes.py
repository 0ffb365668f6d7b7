"""Which classes a data set has, and which spellings mean the same one."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from detector.data.formats.annotations import Annotation, Problem, Reading
from detector.data.formats.layout import Layout
from detector.data.records import merged_classes, name_key, positions
from detector.utils.files import beginning, parse_file

_NAME_LISTS = ("classes.txt", "_darknet.labels", "labels.txt")
_LABEL_MAPS = ("labelmap.txt", "predefined_classes.txt", "class_names.txt", "classes.csv", ".pbtxt", ".names")


def tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def name_lists(paths: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Those of the files that give a class name on each line."""
    return {
        path: parse_file(path, _names_by_line)
        for path in paths
        if path.lower().endswith((*(os.sep + name for name in _NAME_LISTS), ".names"))
    }


def _names_by_line(text: str) -> tuple[str, ...]:
    lines = [line.strip() for line in text.strip().splitlines()]
    if "" in lines and any(lines[1::2]):  # a list that is double-spaced throughout leaves no doubt
        raise ValueError(
            f"the line after {lines[lines.index('') - 1]!r} is empty, which some tools count as a class and others "
            "do not. Remove it, or write a name there"
        )
    return tuple(filter(None, lines))


def _mapped_names(layout: Layout) -> set[str]:
    """Whatever could be a class name in the lists and label maps that tools leave beside their annotations."""
    texts = [beginning(path).decode("utf-8-sig", "replace") for path in layout.ending(*_NAME_LISTS, *_LABEL_MAPS)]
    lines = [line for text in texts for line in text.splitlines()]
    return {tidy(name) for line in lines for name in (line, line.rsplit(":", 3)[0], *re.split("[,'\"]", line))}


def declared_ids(reading: Reading, annotations: Sequence[Annotation]) -> list[dict[int, str]]:
    """The declarations of the files that these annotations come from."""
    sources = {"", *(each.source for each in annotations)}
    # Many label files may share one list.
    return list(
        {id(names): names for source, names in reading.categories.items() if source in sources and names}.values()
    )


def class_ids(declared: list[dict[int, str]], classes: Sequence[str]) -> list[dict[str, int]]:
    """Each declaration by name, in the spelling of `classes` where they have it."""
    results = []
    for numbered in declared:
        names, ids = [tidy(name) for name in numbered.values()], dict[str, int]()
        for number, name, at in zip(numbered, names, positions(names, classes), strict=True):
            ids.setdefault(classes[at] if at >= 0 else name, number)
        results.append(ids)
    return results


def class_labels(
    reading: Reading, annotations: Sequence[Annotation], layout: Layout | None
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes, and the label of each spelling. Names that one file declares apart stay apart."""
    counts = Counter(item.name for annotation in annotations for item in annotation.objects)
    declared = declared_ids(reading, annotations)
    if not declared:
        return _undeclared(counts, reading, annotations, layout)
    known: tuple[str, ...] = ()
    for names in (*(each.values() for each in declared), *([name] for name in counts)):
        known = merged_classes(known, list(dict.fromkeys(map(tidy, names))))
    spelled = {name: known[positions([tidy(name)], known)[0]] for name in counts}
    used = set(spelled.values())
    labels = {name: label for label, name in enumerate(name for name in known if reading.keeps_unused or name in used)}
    return tuple(labels), labels | {name: labels[spelled[name]] for name in counts}


def _undeclared(
    counts: Counter[str], reading: Reading, annotations: Sequence[Annotation], layout: Layout | None
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Of several spellings the commonest names the class."""
    apart: set[str] = set()
    if len(set(map(name_key, counts))) < len(counts):
        mapped = _mapped_names(layout) if layout else set()
        spellings = Counter(map(name_key, mapped))
        apart = {name for name in mapped if spellings[name_key(name)] > 1}
    keys = {name: (name_key(name), tidy(name) if tidy(name) in apart else "") for name in counts}
    usual: dict[tuple[str, str], str] = {}
    for name, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        if (chosen := usual.setdefault(keys[name], name)) != name:
            source = next(each.source for each in annotations if any(item.name == name for item in each.objects))
            reading.problems.append(Problem(source, f"class {name!r} ({count} in all) is taken as {chosen!r}"))
    labels = {key: label for label, key in enumerate(sorted(usual))}
    return tuple(tidy(usual[key]) for key in labels), {name: labels[keys[name]] for name in counts}
