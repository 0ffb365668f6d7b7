"""report.html: one page with everything inside it, and its pictures as PNG files beside it."""

import base64
import io
import platform
import re
import zlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from detector.config.values import stored_values
from detector.inference.evaluate import with_training_notes
from detector.report import plots, wording
from detector.report.confusion import draw_confusion
from detector.report.drawing import captioned, png_bytes
from detector.report.review import Picture, Review
from detector.runs.folder import RunFolder
from detector.utils.files import as_text
from detector.utils.progress import duration, say
from detector.utils.version import __version__

_SAMPLES, _MISTAKES = 12, 6


def write_report(
    run: RunFolder,
    review: Review,
    split: str,
    metrics: dict[str, Any],
    images: Sequence[str] = (),
    sweep: dict[str, Any] | None = None,
) -> None:
    chosen = review.named(images) or review.samples(_SAMPLES)
    history, classes, primary_metric = run.read_history(), review.records.classes, review.model.task.primary_metric

    outputs = run.outputs()

    def save(path: Path, content: bytes | str) -> None:
        if outputs.may_write(name := path.relative_to(run.path).as_posix()):
            outputs.write(name, content)
        else:
            say(f"Left {path} as it is: it was changed, or is not from detector. Move it away to get a new one.")

    def chart(name: str, image: Image.Image) -> str:
        save(run.pictures / f"{name}.png", content := png_bytes(image))
        return "data:image/png;base64," + base64.b64encode(content).decode()

    def photo(picture: Picture) -> dict[str, str]:
        with_caption = captioned(picture.image, f"{picture.name}: {picture.caption}")
        save(run.pictures / f"{_file_name(f'{split}-{picture.name}')}.png", png_bytes(with_caption))
        picture.image.save(content := io.BytesIO(), "JPEG", quality=88, subsampling=0)
        return {
            "name": picture.name,
            "caption": picture.caption,
            "source": "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode(),
        }

    titles = {"train": "training", "val": "validation"}
    page = _template().render(
        name=run.path.name,
        split=titles.get(split, split),
        images=len(review.records),
        settings=stored_values(review.model.config.settings) | {"data": " ".join(run.settings().data)},
        notes=with_training_notes(metrics.get("notes", ()), review.model),
        left_out_images=metrics.get("left_out_images", ()),
        has_boxes=review.model.task.has_boxes,
        min_score=review.min_score,
        cards=[
            (*wording.METRICS.get(key, (key, "")), metrics[key])
            for key in dict.fromkeys([primary_metric, *wording.METRICS])
            if key in metrics
        ],
        per_class=metrics["per_class"],
        columns=wording.COLUMNS | review.model.task.column_titles,
        confusion_unit=review.model.task.confusion_unit,
        best_epoch=history["best_epoch"],
        epochs=len(history["epochs"]),
        curves=chart("loss-curves", plots.learning_curves(history["epochs"], primary_metric)),
        confusions=[
            chart(f"confusion-{key}", draw_confusion(np.array(counts), classes, titles[key]))
            for key, counts in history["confusion"].items()
        ],
        precision_recall=chart(f"precision-recall-{split}", plots.precision_recall(review.curves())),
        samples=[photo(review.picture(index)) for index in chosen],
        mistakes=[photo(review.picture(index)) for index in review.worst(_MISTAKES)],
        sweep=sweep,
        sweep_plot=sweep and chart("sweep", plots.sweep_scores(sweep["trials"], sweep["swept"], primary_metric)),
        facts={
            "time spent": duration(run.read_metrics()["seconds"]),
            "hardware": history["hardware"],
            "detector": __version__,
            "Python": platform.python_version(),
            **{package: version(package) for package in ("torch", "torchvision", "timm")},
        },
    )
    save(run.report, as_text(page))


def _file_name(name: str) -> str:
    """Names that differ stay apart, though they are shortened or lose their slashes."""
    safe = re.sub(r"[^\w.-]+", "_", name).encode()[:100].decode(errors="ignore")
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode()):08x}"


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["figure"] = lambda value: (
        "-" if value is None else f"{value:.3f}" if isinstance(value, float) else value
    )
    return environment.get_template("page.html")
