"""COCO's AP, from faster-coco-eval."""

from contextlib import redirect_stdout
from io import StringIO

import numpy as np

from detector.data.records import Boxes, Records
from detector.evaluation.detections import Detections
from detector.utils.garbage import no_garbage_collection


def as_xywh(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[..., :2], boxes[..., 2:] - boxes[..., :2]], axis=-1)


@no_garbage_collection()
def coco_metrics(detections: Detections, records: Records) -> dict[str, float | None]:
    from faster_coco_eval import COCO, COCOeval_faster

    names, truth = ("coco_ap", "coco_ap50", "coco_ap75"), records.objects
    if truth.ignored.all() or not len(detections):
        return dict.fromkeys(names, None if truth.ignored.all() else 0.0)

    # COCO breaks ties between scores by image id, so our numbers must keep the order of the file's own.
    image_ids = np.argsort(np.lexsort((records.numbers, np.char.str_len(records.numbers))))

    def collection(boxes: Boxes | Detections, key: str, values: np.ndarray, areas: np.ndarray) -> COCO:
        columns = (image_ids[boxes.image], as_xywh(boxes.xyxy), boxes.label, values, areas)
        rows = enumerate(zip(*(column.tolist() for column in columns), strict=True), 1)
        return COCO(
            {
                "images": [{"id": index} for index in range(len(records))],
                "categories": [{"id": label} for label in range(len(records.classes))],
                "annotations": [
                    {"id": number, "image_id": image, "bbox": box, "category_id": label, key: value, "area": area}
                    for number, (image, box, label, value, area) in rows
                ],
            }
        )

    with redirect_stdout(StringIO()):
        evaluation = COCOeval_faster(
            # COCO has no "difficult". It ignores a box whose area is out of range in just that way.
            collection(truth, "iscrowd", truth.crowd.astype(int), np.where(truth.ignored, -1, 1)),
            collection(detections, "score", detections.score, np.ones(len(detections), int)),
            "bbox",
        )
        evaluation.params.areaRng, evaluation.params.areaRngLbl, evaluation.params.maxDets = [[0, 1e10]], ["all"], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"]  # IoU threshold, recall, class, area, most detections; -1 for no true box
    parts = (precision, precision[0], precision[5])
    return {name: float(part[part >= 0].mean()) for name, part in zip(names, parts, strict=True)}
