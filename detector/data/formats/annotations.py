"""What every reader returns."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from detector.utils.errors import UserError
from detector.utils.files import describe

Box = tuple[float, float, float, float]


class Object(NamedTuple):
    name: str
    box: Box
    difficult: bool = False
    crowd: bool = False


class Region(NamedTuple):
    box: Box
    name: str | None = None  # "" if it shows nothing, None if that is not given
    target: Box | None = None


@dataclass(slots=True, eq=False)
class Annotation:
    """One image as its annotation file describes it."""

    source: str
    id: str
    name: str = ""  # of its image, as written
    size: tuple[float, float] = (0, 0)  # as stated; zero if not
    objects: Sequence[Object] = ()
    regions: Sequence[Region] = ()
    table: str = ""  # the name of its subset or file, if that describes many images
    subset: str = ""  # the split that its file declares for it
    fractions: bool = False  # boxes are fractions of the image, not pixels
    number: str = ""  # COCO's image id
    image: str = ""  # empty if the file was not found
    missing: str = ""  # why, if there is more to say
    fault: str = ""  # why it cannot be read, which matters only if it is in a split


@dataclass(frozen=True)
class Problem:
    file: str
    message: str
    fatal: bool = False  # otherwise it was repaired as the message says


@dataclass
class Reading:
    """A data set as a reader found it."""

    annotations: list[Annotation] = field(default_factory=list)
    splits: dict[str, list[Annotation]] = field(default_factory=dict)  # empty until something declares them
    # The classes that each file declares, by their numbers. Under "" are those of the whole set.
    categories: dict[str, dict[int, str]] = field(default_factory=dict)
    keeps_unused: bool = True  # declared classes that no object has
    problems: list[Problem] = field(default_factory=list)
    consulted: set[str] = field(default_factory=set)  # lists and descriptions that were used

    @contextmanager
    def table(self, path: str, name: str) -> Iterator[None]:
        """Around the reading of a file of many images. If that fails, one broken annotation stands for them all."""
        try:
            yield
        except UNPARSABLE as error:
            self.annotations.append(Annotation(path, "", table=name, fault=describe(error)))

    def note(self, files: Sequence[str], message: str, kind: str) -> None:
        """One line for all the files of which the same is true."""
        if files:
            self.problems.append(Problem(files[0], f"{message} ({len(files)} such {kind})" if files[1:] else message))


UNPARSABLE = (OSError, ValueError, RecursionError)


def refuse(problems: Iterable[Problem], most: int = 50) -> None:
    """Raise one error that lists all the fatal problems, if there are any."""
    lines = [f"  {problem.file}: {problem.message}" for problem in problems if problem.fatal]
    if lines:
        rest = [f"  and {len(lines) - most} more, which `detector inspect` lists"] if len(lines) > most else []
        raise UserError("\n".join(["The data cannot be used until these are fixed or removed:", *lines[:most], *rest]))
