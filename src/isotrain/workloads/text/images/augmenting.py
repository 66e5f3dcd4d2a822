"""Vary a training image by a random crop and mirroring. The model's processor frames the result."""

import math

import numpy as np
from PIL import Image, ImageOps

_LEAST_AREA = 0.5
_MOST_STRETCH = 4 / 3


def stored_pixels(size: tuple[int, int]) -> int:
    """The pixels to keep of a training image, so that its smallest crop has the model's `size`."""
    return int(size[0] * size[1] / _LEAST_AREA)


def shrunk(image: Image.Image, most_pixels: int) -> Image.Image:
    scale = math.sqrt(most_pixels / (image.width * image.height))
    if scale >= 1:
        return image
    width, height = (max(1, int(side * scale)) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def augmented(image: Image.Image, seed: tuple[int, ...], *, flips: bool) -> Image.Image:
    """Stored runs depend on these draws. See `NUMERICS_VERSION`."""
    area, stretch, left, top, coin = np.random.default_rng(seed).random(5).tolist()
    area, stretch = _LEAST_AREA + (1 - _LEAST_AREA) * area, _MOST_STRETCH ** (2 * stretch - 1)
    width = math.ceil(image.width * min(1, math.sqrt(area * stretch)))
    height = math.ceil(image.height * min(1, math.sqrt(area / stretch)))
    left, top = int(left * (image.width - width + 1)), int(top * (image.height - height + 1))
    image = image.crop((left, top, left + width, top + height))
    return ImageOps.mirror(image) if flips and coin < 0.5 else image
