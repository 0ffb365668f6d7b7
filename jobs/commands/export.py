"""`detector export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import tyro

from detector.config.settings import Trust
from detector.inference.subject import run_around
from detector.runs.folder import MODEL, model_file
from detector.utils.errors import UserError
from detector.utils.outputs import OutputFolder
from jobs.flags import parse
from jobs.output import shown


@dataclass(frozen=True, kw_only=True)
class ExportFlags(Trust):
    """Write a model as ONNX, with its resizing, decoding and NMS."""

    run: tyro.conf.Positional[str]
    """A run folder or a model.safetensors."""
    out: str | None = None
    """By default model.onnx, beside the model."""


def main(arguments: Sequence[str]) -> int:
    flags = parse(ExportFlags, "export", arguments)
    source = model_file(flags.run)
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UserError('Export needs the ONNX libraries. In the project\'s folder: pip install ".[onnx]"')
    if flags.out and not flags.out.endswith(".onnx"):
        raise UserError(f"--out is {flags.out}; name a file that ends in .onnx.")
    path = Path(flags.out) if flags.out else source.with_suffix(".onnx")
    run = run_around(path.with_name(MODEL))
    outputs = run.outputs() if run else OutputFolder(path.parent)
    outputs.check([path.name])
    from detector.inference.onnx_export import export_onnx
    from detector.tasks.model import Model

    with outputs.replacing(path.name) as partial:
        export_onnx(Model.load(source, flags.trust_code), partial)
    print(shown(path))
    return 0
