"""COCO's AP, from faster-coco-eval."""

from contextlib import redirect_stdout
from io import StringIO

import numpy as np

from detector.data.records import Records
from detector.evaluation.detections import Detections
from detector.garbage import no_garbage_collection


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

    def collection(images: np.ndarray, boxes: np.ndarray, **columns: np.ndarray) -> COCO:
        columns |= {"id": np.arange(1, len(boxes) + 1), "image_id": image_ids[images], "bbox": as_xywh(boxes)}
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return COCO(
            {
                "images": [{"id": index} for index in range(len(records))],
                "categories": [{"id": label} for label in range(len(records.classes))],
                "annotations": [dict(zip(columns, row, strict=True)) for row in rows],
            }
        )

    # COCO has no "difficult". It ignores a box whose area is out of range in just that way.
    area = np.where(truth.ignored, -1, 1)
    with redirect_stdout(StringIO()):
        evaluation = COCOeval_faster(
            collection(truth.image, truth.xyxy, category_id=truth.label, iscrowd=truth.crowd.astype(int), area=area),
            collection(
                detections.image,
                detections.xyxy,
                category_id=detections.label,
                score=detections.score,
                area=np.ones(len(detections)),
            ),
            "bbox",
        )
        evaluation.params.areaRng, evaluation.params.areaRngLbl, evaluation.params.maxDets = [[0, 1e10]], ["all"], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"]  # IoU threshold, recall, class, area, most detections; -1 for no true box
    parts = (precision, precision[0], precision[5])
    return {name: float(part[part >= 0].mean()) for name, part in zip(names, parts, strict=True)}
