"""An augmentation of your own: any function from (image, target) to (image, target), as torchvision's transforms are.

detector train --data demo --backbone resnet18 --augment examples/own_augment.py:own_augment
"""

from torch import Tensor
from torchvision.transforms import v2

TRANSFORMS = v2.Compose(
    [
        v2.ColorJitter(brightness=0.3, contrast=0.3),
        v2.RandomAffine(degrees=0, translate=(0.1, 0.1), scale=(0.8, 1.2)),
        v2.SanitizeBoundingBoxes(),  # drops boxes that left the image, with their labels
    ]
)


def own_augment(image: Tensor, target: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    return TRANSFORMS(image, target)
