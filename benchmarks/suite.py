"""Train and score on public sets from several fields, and print a table beside published figures.

python benchmarks/suite.py FOLDER [--only NAME ...] [flags of `detector train`]

FOLDER holds a clone of each set's repository. The runs go under FOLDER/runs, and one that is there is continued.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import NamedTuple

from measure import detector


class DataSet(NamedTuple):
    repository: str  # on GitHub
    inside: str
    split: str
    published: str = ""  # COCO AP (mAP50) of a whole network fine-tuned from COCO weights, on its authors' split


SETS = {
    "BCCD": DataSet("Shenggan/BCCD_Dataset", "BCCD", "test", "YOLO11n 0.652 (0.928)"),
    "NEU-DET": DataSet("lShawnl/YOLOv11-NEU-DET", "ultralytics-main/NEU-DET", "val", "YOLO11n 0.418 (0.772)"),
    "chess": DataSet("jsansao/ChessPiecesv23", "", "test"),
    "raccoon": DataSet("datitran/raccoon_dataset", "", "test"),
    "kangaroo": DataSet("experiencor/kangaroo", "", "val"),
    "aerial": DataSet("jekhor/aerial-cars-dataset", "", "test"),
}


def row(name: str, data: Path, run: Path, flags: list[str]) -> str:
    detector("train", "--data", data, "--out", run, *flags)
    scores = detector("evaluate", run, "--split", SETS[name].split, "--json").json()
    cells = (name, f"{scores['images']} {scores['split']}", f"{scores['coco_ap']:.3f}", f"{scores['coco_ap50']:.3f}")
    return f"| {' | '.join(cells)} | {SETS[name].published} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=SETS, default=SETS)
    options, flags = parser.parse_known_args()
    clones = {name: options.folder / SETS[name].repository.partition("/")[2] for name in options.only}
    if missing := [name for name, clone in clones.items() if not clone.is_dir()]:
        lines = (f"git clone --depth 1 https://github.com/{SETS[name].repository}" for name in missing)
        sys.exit("\n  ".join([f"First, in {options.folder}:", *lines]))
    runs = options.folder / "runs" / ("-".join(re.findall(r"[\w.]+", " ".join(flags))) or "defaults")
    print("| Data | Images scored | COCO AP | mAP50 | Published |\n|---|---|---|---|---|", flush=True)
    for name, clone in clones.items():
        print(row(name, clone / SETS[name].inside, runs / name, flags), flush=True)


if __name__ == "__main__":
    main()
