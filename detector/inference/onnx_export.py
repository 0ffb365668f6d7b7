"""A model as one ONNX graph, from an image's pixels to its final detections."""

import dataclasses
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from detector.config.settings import number
from detector.data.loading.batch import collate
from detector.data.records import Boxes
from detector.data.transforms.views import ASPECT_STEP, MOST_ASPECT_STEPS, ResizePolicy, View
from detector.inference.postprocess import LEAST_SCORE, NMS_IOU
from detector.tasks.base import Candidates
from detector.tasks.model import Model
from detector.utils.errors import UserError
from detector.utils.files import write_file

_OPSET = 18
_HEADER = f'<ir_version: 10, opset_import: ["": {_OPSET}]>'


class _Core(nn.Module):
    """From a view's (1, 3, H, W) pixels to candidates."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        none = Boxes.of(np.zeros(0), np.zeros((0, 4)))
        self.blank = collate([[]], [View((0, 0, 1, 1), (1, 1))], [none], [none])

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        model = self.model
        view = View((0, 0, 1, 1), (pixels.shape[2], pixels.shape[3]))
        batch = dataclasses.replace(self.blank, inputs=model.at_cut([pixels]), views=[view])
        boxes, scores, labels = model.task.candidates(model(batch), batch)
        return boxes[0], scores[0], labels[0]


def _window_graph(resize_policy: ResizePolicy) -> str:
    """`ResizePolicy.view`, and the pixels in its window."""
    steps = range(-MOST_ASPECT_STEPS, MOST_ASPECT_STEPS + 1)
    shapes = ", ".join("{}, {}".format(*resize_policy.shape(round(1e6 * ASPECT_STEP**step), 10**6)) for step in steps)
    window = "sides = Identity(size)"
    if resize_policy.fit == "center":
        window = f"""crop = Constant<value = double {{{resize_policy.crop_share}}}>() pair = Shape(size)
        shorter = ReduceMin(size) share = Mul(shorter, crop) side = Round(share) sides = Expand(side, pair)"""
    return f"""{_HEADER}
    window (uint8[height, width, 3] image)
    => (uint8[h, w, 3] cut, double rows, double columns, float[4] scale, float[4] origin, float[4] limit)
    <double[{len(steps)}, 2] shapes = {{{shapes}}}, double step = {{{np.log(ASPECT_STEP)}}},
     double most = {{{MOST_ASPECT_STEPS}.0}}, double half = {{0.5}}, int64[4] xyxy = {{1, 0, 1, 0}},
     int64 zero = {{0}}, int64 one = {{1}}> {{
        whole_size = Shape<end = 2>(image) size = Cast<to = 11>(whole_size)
        h = Gather(size, zero) w = Gather(size, one) aspect = Div(w, h) log_aspect = Log(aspect)
        steps = Div(log_aspect, step) nearest = Round(steps) least = Neg(most) kept = Clip(nearest, least, most)
        place = Add(kept, most) row = Cast<to = 7>(place) shape = Gather(shapes, row)
        rows = Gather(shape, zero) columns = Gather(shape, one)
        {window}
        spare = Sub(size, sides) margin = Mul(spare, half) start = Floor(margin) end = Add(start, sides)
        starts = Cast<to = 7>(start) ends = Cast<to = 7>(end) cut = Slice(image, starts, ends)
        ratio = Div(sides, shape) scale4 = Gather(ratio, xyxy) scale = Cast<to = 1>(scale4)
        origin4 = Gather(start, xyxy) origin = Cast<to = 1>(origin4)
        limit4 = Gather(size, xyxy) limit = Cast<to = 1>(limit4)
    }}"""


def _resizing_graph(source: str, length: str, target: str) -> str:
    """Swap the first two axes and resize the new first one, in the 16-bit fixed point that torch resizes bytes in.

    ONNX's own Resize is one level off in a few pixels, which is enough to move a score by 0.001.
    """
    return f"""{_HEADER}
    resizing (uint8[a, b, 3] {source}, double {length}) => (uint8[c, a, 3] {target})
    <double zero = {{0.0}}, double half = {{0.5}}, double one = {{1.0}}, double two = {{2.0}},
     double full = {{32767.5}}, double log_two = {{{np.log(2)}}}, double most_bits = {{22.0}},
     int64 first = {{0}}, int64[1] second = {{1}}, int64[2] last_two = {{2, 3}}, int32 white = {{255}}> {{
        lines = Transpose<perm = [1, 0, 2]>({source}) shape = Shape(lines) count = Gather(shape, first)
        old = Cast<to = 11>(count) step = Div(old, {length}) reach = Max(step, one)
        numbers = Range(zero, {length}, one) column = Unsqueeze(numbers, second) middle = Add(column, half)
        centre = Mul(middle, step) edge = Sub(centre, reach) edge_up = Add(edge, half) start = Floor(edge_up)
        span = Mul(reach, two) taps = Add(span, one) offsets = Range(zero, taps, one) tap = Add(start, offsets)
        last = Sub(old, one) inside = Clip(tap, zero, last) real = Equal(tap, inside) mask = Cast<to = 11>(real)
        tap_middle = Add(tap, half) gap = Sub(tap_middle, centre) distance = Abs(gap) far = Div(distance, reach)
        near = Sub(one, far) tent = Max(near, zero) raw = Mul(tent, mask) total = ReduceSum(raw, second)
        weights = Div(raw, total) heaviest = ReduceMax<keepdims = 0>(weights) room = Div(full, heaviest)
        log_room = Log(room) room_bits = Div(log_room, log_two) fitting = Floor(room_bits)
        bits = Min(fitting, most_bits) unit = Pow(two, bits) scaled = Mul(weights, unit) scaled_up = Add(scaled, half)
        whole_weights = Cast<to = 6>(scaled_up) factors = Unsqueeze(whole_weights, last_two)
        places = Cast<to = 7>(inside) bytes = Gather(lines, places) values = Cast<to = 6>(bytes)
        terms = Mul(values, factors) sums = ReduceSum<keepdims = 0>(terms, second)
        whole_unit = Cast<to = 6>(unit) half_unit = Mul(unit, half) rounding = Cast<to = 6>(half_unit)
        sums_up = Add(sums, rounding) levels = Div(sums_up, whole_unit) capped = Min(levels, white)
        {target} = Cast<to = 2>(capped)
    }}"""


def resize_graphs(resize_policy: ResizePolicy) -> list[str]:
    """From an image to `framed_image`, as `cut_views` gives it."""
    planes = f"""{_HEADER}
    planes (uint8[h, w, 3] resized) => (uint8[1, 3, h, w] framed_image) <int64[1] first = {{0}}> {{
        channels = Transpose<perm = [2, 0, 1]>(resized) framed_image = Unsqueeze(channels, first)
    }}"""
    resizing = [_resizing_graph("cut", "columns", "narrowed"), _resizing_graph("narrowed", "rows", "resized")]
    return [_window_graph(resize_policy), *resizing, planes]


def _ending_graph(model: Model) -> str:
    """`postprocess.detect`."""
    classes, most = len(model.classes), number(model.config.settings.max_detections)
    choose = """
        numbers = Range(zero, classes, one) column = Unsqueeze(numbers, second) is_class = Equal(column, raw_labels)
        low = Slice(raw_boxes, first, pair, second) high = Slice(raw_boxes, pair, four, second) sides = Sub(high, low)
        narrow = ReduceMin<keepdims = 0>(sides, second) has_area = Greater(narrow, nothing)
        counts = And(is_class, has_area)
        table = Where(counts, raw_scores, nothing) tables = Unsqueeze(table, first)
        one_image = Unsqueeze(raw_boxes, first)
        triples = NonMaxSuppression(one_image, tables, most, iou, least) kept = Gather<axis = 1>(triples, two)
        kept_scores = Gather(raw_scores, kept) found = Shape(kept) count = Min(found, most)
        best, order = TopK(kept_scores, count) rows = Gather(kept, order)"""
    if model.task.skips_nms:
        choose = "count = Size(raw_scores) rows = Range(zero, count, one)"
    return f"""{_HEADER}
    ending (float[k, 4] raw_boxes, float[k] raw_scores, int64[k] raw_labels, float[4] scale, float[4] origin,
    float[4] limit)
    => (float[n, 4] boxes, float[n] scores, int64[n] labels)
    <int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 classes = {{{classes}}}, int64[1] first = {{0}},
    int64[1] second = {{1}},
     int64[1] pair = {{2}}, int64[1] four = {{4}}, int64[1] most = {{{most}}}, float nothing = {{0.0}},
     float[1] iou = {{{NMS_IOU}}}, float[1] least = {{{LEAST_SCORE}}}> {{
        {choose}
        scores = Gather(raw_scores, rows) labels = Gather(raw_labels, rows) chosen = Gather(raw_boxes, rows)
        scaled = Mul(chosen, scale) moved = Add(scaled, origin) inside = Min(moved, limit)
        boxes = Max(inside, nothing)
    }}"""


def chained(*graphs: onnx.ModelProto | str) -> onnx.ModelProto:
    """One graph, in which each part's inputs are earlier parts' outputs of the same name."""
    parts = [onnx.parser.parse_model(each) if isinstance(each, str) else each for each in graphs]
    nodes: list[onnx.NodeProto] = []
    weights = []
    for index, part in enumerate(parts):
        ports = {each.name for each in (*part.graph.input, *part.graph.output)} | {""}
        for node in part.graph.node:
            node.name = f"{index}/{len(nodes)}"
            for names in (node.input, node.output):
                names[:] = [name if name in ports else f"{index}/{name}" for name in names]
            del node.metadata_props[:]  # stack traces, with this machine's paths
            nodes.append(node)
        for weight in part.graph.initializer:
            weight.name = weight.name if weight.name in ports else f"{index}/{weight.name}"
            weights.append(weight)
    used = {name for node in nodes for name in node.input}  # onnxruntime warns of each other weight
    weights = [weight for weight in weights if weight.name in used]
    graph = onnx.helper.make_graph(nodes, "detector", parts[0].graph.input, parts[-1].graph.output, weights)
    return onnx.helper.make_model(graph, ir_version=parts[0].ir_version, opset_imports=parts[0].opset_import)


def export_onnx(model: Model, path: Path) -> None:
    if model.task.takes_regions:
        raise UserError(
            "This model needs regions from outside, which an ONNX graph cannot make. Export one with learned proposals."
        )
    resize_policy, multiple = model.resize_policy, model.resize_policy.multiple
    example = torch.zeros(1, 3, *resize_policy.shape(4, 3), dtype=torch.uint8)
    sides = {
        axis: multiple * torch.export.Dim(name, min=2, max=1024)
        for axis, name in ((2, "row_steps"), (3, "column_steps"))
    }
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Core(model).eval(),
            (example,),
            input_names=["framed_image"],
            output_names=[f"raw_{name}" for name in Candidates._fields],
            dynamic_shapes=(sides,) if resize_policy.fit == "whole" else None,
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program
    graph = chained(*resize_graphs(resize_policy), program.model_proto, _ending_graph(model))
    onnx.helper.set_model_props(graph, {"classes": json.dumps(model.classes), "min_score": str(model.config.min_score)})
    write_file(path, graph.SerializeToString())
