"""The built-in tasks."""

TASKS = {
    "region": "detector.tasks.region:RegionTask",
    "grid": "detector.tasks.grid:GridTask",
    "localize": "detector.tasks.localize:LocalizeTask",
    "multilabel": "detector.tasks.multilabel:MultilabelTask",
}
