"""Decode an image to what a viewer shows: upright, opaque, and in 8-bit RGB."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from isotrain.errors import InputError

# Pillow knows many more formats, and opens one of them by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
_MOST_ELONGATION = 100
"""Scaling the short side of a longer strip up to a model's size could fill the memory."""


class UnusableImageError(Exception):
    """Its message can follow "a row with"."""


def decode(data: bytes, place: str, least_side: int | None = None) -> Image.Image:
    """With `least_side`, a large JPEG is decoded faster at a smaller size, down to that one."""
    with _failures_explained(place):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if least_side:
            image.draft(None, (least_side, least_side))
    return as_seen(image, place)


def as_seen(image: Image.Image, place: str) -> Image.Image:
    """Return a new image. Of an animation, it is the first frame."""
    if not 0 < max(image.size) <= _MOST_ELONGATION * min(image.size):
        raise UnusableImageError(f"an image over {_MOST_ELONGATION} times as long as it is wide")
    with _failures_explained(place):
        image = _in_eight_bits(ImageOps.exif_transpose(image))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which makes a 16-bit image almost all white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    low, high = 0, 65535
    if not image.mode.startswith("I;16"):  # 32-bit numbers have no customary range.
        low, high = values.min(), values.max()
    return Image.fromarray(np.rint((values - low) * (255 / (high - low or 1))).astype(np.uint8))


@contextmanager
def _failures_explained(place: str) -> Iterator[None]:
    try:
        # Pillow warns of odd metadata, and of sizes that cameras now reach.
        with warnings.catch_warnings(action="ignore"):
            yield
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{place} is too large to decode. {error} Shrink the image, or remove it."
        ) from None
    except UnidentifiedImageError:
        raise UnusableImageError(
            "a file that is not a JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF or PPM image"
        ) from None
    except MemoryError:
        raise
    except Exception:  # Each of Pillow's decoders fails in its own way.
        raise UnusableImageError("a damaged or incomplete image") from None
