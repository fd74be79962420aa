"""A custom transform with torchvision: detlab train fcos --data DATA augment.transform=photo_transform:transform"""

from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

PIPELINE = v2.Compose(
    [
        v2.RandomApply([v2.GaussianBlur(5)], p=0.2),
        v2.RandomEqualize(p=0.1),
        v2.RandomPerspective(distortion_scale=0.2, p=0.3, fill=114),
    ]
)


def transform(image: Tensor, boxes: Tensor, labels: Tensor, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Blur, equalize and tilt `image`. torchvision uses torch's global generator, which detlab has set to `seed`."""
    boxes = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(image.shape[1], image.shape[2]))
    image, boxes = PIPELINE(image, boxes)
    return image, boxes, labels
