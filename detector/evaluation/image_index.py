"""Which image of a split a name means, when it was written on another machine or by another tool."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from detector.data.formats.layout import image_stem, loose, stem
from detector.data.records import Records
from detector.utils.files import as_text


def _parts(name: str) -> list[str]:
    """The file's name, then its folders from the innermost out."""
    return [part for part in as_text(name).replace("\\", "/").split("/") if part not in ("", ".", "..")][::-1] or [""]


def distinct_names(paths: Sequence[str]) -> dict[str, str]:
    """For each image a name that an index finds it by: its stem, or the end of its path where it has a namesake."""
    keys = {path: {loose(stem(path)), loose(os.path.basename(path))} for path in paths}
    counts = Counter(key for own in keys.values() for key in own)
    # From the folder that they all share on, so that no name is the end of another.
    root = os.path.dirname(os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths]))
    return {
        path: stem(path) if all(counts[key] == 1 for key in own) else os.path.abspath(path)[len(root) :].lstrip(os.sep)
        for path, own in keys.items()
    }


class ImageIndex:
    """A name means the image whose path has the longest ending in common with it. Failures are ValueErrors."""

    def __init__(self, records: Records, split: str, other_paths: Iterable[str] = ()) -> None:
        """`other_paths` are the images of other splits, which must not be taken for their namesakes in this one."""
        self._split, self._count = split, len(records)
        ids, paths = records.ids.tolist(), records.paths.tolist()
        self._paths = [path or name for path, name in zip(paths, ids, strict=True)]
        self._paths += sorted(set(other_paths) - {"", *paths})
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for image, path in enumerate(self._paths):
            name = path.rpartition(os.sep)[2]
            for key in {loose(as_text(each)) for each in (name, stem(name), *ids[image : image + 1])}:
                self._by_name[key].append(image)
        self._by_folder: dict[tuple[str, ...], dict[str, list[int]]] = {}
        self._found: dict[str, int] = {}
        self._longest_names: dict[int, str] = {}

    def candidates(self, name: str) -> list[int]:
        """The split's images that fit the name best."""
        file, *folders = _parts(name)
        fits = [self._deepest(key, folders) for key in dict.fromkeys((file, image_stem(file)))]
        images = max(fits, key=lambda fit: (fit[0], bool(fit[1])))[1]
        if len(images) < 2:
            return images
        same_case = [image for image in images if self._is_spelled(image, file, folders)]
        return same_case or images

    def find(self, name: str) -> int:
        if name not in self._found:
            self._found[name] = image = self.only(self.candidates(name), name)
            self._claim(image, name)
        return self._found[name]

    def only(self, images: list[int], name: str | int | None) -> int:
        if not images:
            raise self.absent(name)
        if len(images) > 1:
            first, second = (self._paths[image] for image in images[:2])
            raise ValueError(
                f"image {name!r} could be {first} or {second}; name each image by enough of its path to tell them apart"
            )
        return images[0]

    def absent(self, name: str | int | None) -> ValueError:
        return ValueError(f"image {name!r} is not in the {self._split} split; check --split and --data")

    def _deepest(self, file: str, folders: list[str]) -> tuple[int, list[int]]:
        """How many parts of the name fit some image, and those of these images that are in the split."""
        ending: tuple[str, ...] = (loose(file),)
        if not (images := self._by_name.get(ending[0])):
            return 0, []
        for folder in map(loose, folders if len(images) > 1 else ()):
            if ending not in self._by_folder:
                groups = self._by_folder.setdefault(ending, defaultdict(list))
                for image in images:
                    groups[loose("".join(_parts(self._paths[image])[len(ending) :][:1]))].append(image)
            if folder not in self._by_folder[ending]:
                break
            images, ending = self._by_folder[ending][folder], (*ending, folder)
        return self._depth(images[0], folders), [image for image in images if image < self._count]

    def _depth(self, image: int, folders: list[str]) -> int:
        pairs = zip(_parts(self._paths[image])[1:], folders, strict=False)
        fits = [loose(own) == loose(named) for own, named in pairs]
        return 1 + [*fits, False].index(False)

    def _is_spelled(self, image: int, file: str, folders: list[str]) -> bool:
        own, *own_folders = _parts(self._paths[image])
        depth = self._depth(image, folders) - 1
        return file in (own, stem(own)) and own_folders[:depth] == folders[:depth]

    def _claim(self, image: int, name: str) -> None:
        """Names in two different folders are two pictures, so the split lacks one of them."""
        other = self._longest_names.setdefault(image, name)
        shorter, longer = sorted((name, other), key=lambda each: len(_parts(each)))
        if any(loose(one) != loose(two) for one, two in zip(_parts(shorter)[1:], _parts(longer)[1:], strict=False)):
            raise ValueError(
                f"images {other!r} and {name!r} cannot both be {self._paths[image]} of the {self._split} split; "
                "check --split and --data"
            )
        self._longest_names[image] = longer
