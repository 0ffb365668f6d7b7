"""What each metric means, for someone who meets it for the first time."""

METRICS = {
    "voc07_map": (
        "mAP (VOC 2007)",
        (
            "For each class, how well correct answers outrank wrong ones and how many objects are found, "
            "measured at 11 points; then the mean over classes. 1 is perfect."
        ),
    ),
    "voc_map": (
        "mAP (all points)",
        (
            "The same from the whole precision-recall curve. "
            "A box is correct if it has the right class and an IoU of at least 0.5 with a true box."
        ),
    ),
    "coco_ap": (
        "COCO AP",
        "The mean of the mAP over IoU thresholds from 0.5 to 0.95. It rewards tight boxes, so it is always lower.",
    ),
    "coco_ap50": ("mAP50", "COCO's mAP at an IoU of 0.5, where a roughly placed box is enough."),
    "image_map_at_10": (
        "Per-image AP@10",
        "How well each image's ten best detections rank, averaged over images. This is not VOC mAP.",
    ),
    "region_accuracy": (
        "Region accuracy",
        "The share of regions with the right class and, unless they show nothing, a box with IoU over 0.5.",
    ),
    "mean_iou": (
        "Mean IoU",
        "How well predicted boxes fit true ones: the area that they share over the area that they cover together.",
    ),
    "proposal_recall": (
        "Proposal recall",
        "The share of true objects that some proposed region covers. The rest can hardly be found.",
    ),
    "localization_ap": (
        "Localization AP",
        "How well the images whose box is right, with an IoU of at least 0.5, outrank all others.",
    ),
    "presence_accuracy": (
        "Presence accuracy",
        "The share of images where the model is right about whether the object is there.",
    ),
    "presence_ap": ("Presence AP", "How well images with the object outrank those without it. 1 is perfect."),
    "iou_at_least_half": ("Well placed", "The share of present objects whose box has an IoU of at least 0.5."),
    "map": (
        "mAP",
        (
            "For each class, how well images that show it outrank those that do not; then the mean over classes. "
            "1 is perfect."
        ),
    ),
    "precision_at_k": (
        "Precision@k",
        (
            "The share of an image's k likeliest classes that are really there. "
            "Images with fewer than k classes keep it below 1."
        ),
    ),
    "recall_at_k": ("Recall@k", "The share of an image's true classes that are among its k likeliest."),
    "f1": ("F1", "The balance of precision and recall at the score threshold."),
}

COLUMNS = {
    "objects": "True boxes",
    "images": "Images",
    "voc07_ap": "AP (VOC 2007)",
    "voc_ap": "AP (all points)",
    "ap": "AP",
    "localization_ap": "Localization AP, as drawn below",
    "precision": "Share of detections correct",
    "recall": "Share of true ones found",
    "precision_at_10": "Correct, of each image's top 10",
    "recall_at_10": "Found, in each image's top 10",
}
