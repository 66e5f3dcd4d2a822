"""Split a model's image processor in two, so that the cache can hold bytes and not floats.

`frame` resizes and crops. `finish` rescales and normalises. Together they are the stock processor.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from isotrain.errors import InputError, IsotrainError
from isotrain.models.auto_maps import IMAGE_PROCESSOR
from isotrain.models.source import Source, first_line, load_config, load_part
from isotrain.workloads.text.images.costs import vision_config

_FRAMING = ("do_resize", "do_center_crop")
# EfficientNet's `include_top` normalises a second time.
_FINISHING = ("do_rescale", "do_normalize", "do_flip_channel_order", "include_top")


@dataclass(frozen=True)
class Framer:
    processor: Any
    mode: str
    """Pillow's name for the model's channels: "RGB", or "L" for one."""
    size: tuple[int, int] = (0, 0)
    """The height and width of the model's input."""

    @property
    def auto_map(self) -> Any:
        """For `remote_code.code_of`, which takes this where other tasks have a tokenizer."""
        return getattr(self.processor, "auto_map", None)

    def frame(self, image: Image.Image) -> Image.Image:
        (planes,) = self._run([image], without=_FINISHING)
        return Image.fromarray(planes[0] if self.mode == "L" else planes.transpose(1, 2, 0))

    def finish(self, framed: list[Image.Image]) -> Tensor:
        return torch.from_numpy(self._run(framed, without=_FRAMING)).float()

    def save_pretrained(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)

    def _run(self, images: list[Image.Image], without: tuple[str, ...] = ()) -> Any:
        off = {name: False for name in without if getattr(self.processor, name, None)}
        given = [image.convert(self.mode) for image in images]
        return self.processor(given, return_tensors="np", **off)["pixel_values"]


def load_framer(source: Source) -> Framer:
    try:
        # Left to choose, transformers would resize differently where torchvision is installed.
        processor = load_part(source, IMAGE_PROCESSOR, "AutoImageProcessor", backend="pil")
    except IsotrainError:
        raise
    except Exception as error:  # Each processor class validates in its own way.
        raise InputError(
            f"Can't load an image processor from {source.name}: {first_line(error)}. Give a model "
            "whose folder has a preprocessor_config.json."
        ) from None
    channels = getattr(vision_config(load_config(source)), "num_channels", 3)
    mode = "L" if channels == 1 else "RGB"
    try:
        return Framer(processor, mode, _checked_size(Framer(processor, mode), channels))
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"isotrain can't use the image processor of {source.name}: {first_line(error)}. "
            "Correct its preprocessor_config.json, or choose another model."
        ) from None


def _checked_size(framer: Framer, channels: int) -> tuple[int, int]:
    """Try the two halves against the whole, on a wide image and on a tall one."""
    noise = np.random.default_rng(0).integers(0, 256, (48, 80, 3), np.uint8)
    shapes = set()
    for image in map(Image.fromarray, (noise, noise.transpose(1, 0, 2))):
        whole = framer._run([image]).astype(np.float32)
        if not np.array_equal(framer.finish([framer.frame(image)]).numpy(), whole):
            raise ValueError("it does more than resize, crop and normalise")
        shapes.add(whole.shape)
    if len(shapes) > 1:
        raise ValueError("it doesn't bring all images to one size")
    _, planes, height, width = shapes.pop()
    if planes != channels:
        raise ValueError(f"it gives {planes} channels, and the model takes {channels}")
    return height, width
