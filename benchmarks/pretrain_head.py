"""Make the pretrained head that comes with the package, from VOC 2007 trainval.

python benchmarks/pretrain_head.py VOC2007 RUN_FOLDER
"""

import sys
from pathlib import Path

import detector
from detector.config.settings import cache_folder
from detector.config.source import Source
from detector.data.dataset import open_dataset
from detector.tasks.model import Model
from detector.training.head_choice import HEAD_FILE
from detector.training.pretrained_head import write_head

if __name__ == "__main__":
    data, out = sys.argv[1:]
    run = detector.train(data, Path(out), "fast", train_split="trainval", epochs=6, pretrained_head=False)
    images = open_dataset(Source(data=(data,)), cache_folder(None)).splits["trainval"].paths.tolist()
    write_head(Model.load(run), images, HEAD_FILE)
    print(f"{HEAD_FILE}: {HEAD_FILE.stat().st_size / 1e6:.2f} MB")
