"""Predict one class for each image."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from isotrain.config.commands import Generation
from isotrain.config.recipe import Recipe
from isotrain.data.cache import Encoded, Example, Tally
from isotrain.data.pictures import Picture, looks_like_image
from isotrain.data.pixels import UnusableImageError
from isotrain.data.readers.image_files import ImageFiles
from isotrain.data.table import Rows, Table
from isotrain.data.tokens import Tokens
from isotrain.data.values import is_blank
from isotrain.engine.feed import to_device
from isotrain.engine.order import Indices
from isotrain.engine.running_stats import tracking_layers
from isotrain.errors import InputError
from isotrain.models import heads
from isotrain.models.remote_code import code_of
from isotrain.models.source import Source
from isotrain.runs.checkpoints import digest
from isotrain.workloads.recipe import Defaults
from isotrain.workloads.text.images import augmenting, costs
from isotrain.workloads.text.images.framing import Framer, load_framer
from isotrain.workloads.text.tasks.base import Encoder
from isotrain.workloads.text.tasks.batches import Batch, logits_of
from isotrain.workloads.text.tasks.guessing import LABEL_NAMES, ColumnGuesser
from isotrain.workloads.text.tasks.predicting import Inputs
from isotrain.workloads.text.tasks.single_label import SingleLabelTask

_IMAGE_NAMES = ("image", "img", "image_path", "file_name", "path", "file", "photo", "picture")


class ImageClassification(SingleLabelTask):
    name = "image-classification"
    auto_class = costs.AUTO_CLASS
    defaults = Defaults(global_batch_size=32, epochs=5, min_steps=40)
    reads_text = False
    tokenizer: Framer
    _augmentation = "none"

    @classmethod
    def matches_data(cls, guesser: ColumnGuesser, config: Any) -> bool:
        return cls.supports(config)  # An image model has no other task.

    @classmethod
    def matches_model(cls, config: Any, guesser: ColumnGuesser | None) -> bool:
        return cls.supports(config) and heads.has_head(config, "ImageClassification")

    @classmethod
    def supports(cls, config: Any) -> bool:
        return costs.classifies_images(config)

    @classmethod
    def choose_columns(cls, guesser: ColumnGuesser, *, labelled: bool) -> dict[str, str]:
        table = guesser.table
        if labelled and isinstance(table, ImageFiles) and "label" not in table.columns:
            raise InputError(
                f"The images in {table.name} have no labels. Sort them into one folder for each "
                "class and give the folder above those, or give a table of paths and labels."
            )
        found = [name for name, cells in guesser.samples.items() if _are_images(cells)]
        image = guesser.by_name("image", found if len(found) == 1 else ())
        columns = {"image": image or guesser.require("image", _IMAGE_NAMES, "other")}
        if labelled:
            columns["label"] = guesser.require("label", LABEL_NAMES, "category", [columns["image"]])
        return columns

    @classmethod
    def load_processor(cls, source: Source) -> Framer:
        return load_framer(source)

    def configure(self, model: Source, recipe: Recipe | None) -> None:
        if recipe is None:
            return
        self._augmentation = recipe.augmentation
        if recipe.lora_rank and (obstacle := _obstacle_to_lora(self.architecture.shapes())):
            raise InputError(
                f"LoRA can't train {model.name}, because {obstacle}. Drop --lora-rank. To train "
                "fewer weights, hold the first stages still with --freeze."
            )

    def use_labels(self, found: Counter[str], source: str) -> list[str]:
        notices, rows = super().use_labels(found, source), self.head_change.head_ids or []
        # One of ImageNet's names may match by chance. That class would win every image at first.
        if 0 < 2 * sum(row is not None for row in rows) < min(len(rows), self.config.num_labels):
            notice = (
                "The model's head has few of the data's labels, so its output layer starts from "
                "random weights."
            )
            self.head_change = heads.HeadChange([None] * len(rows), notice, starts_anew=True)
        return notices

    def usual_learning_rate(self) -> float:
        return 1e-3 if tracking_layers(self.architecture.shapes()) else 5e-5

    @property
    def dtypes(self) -> dict[str, str]:
        return {"pixels": "u1", "shape": "<i4", "label": "<i4", "input_ids": "u1"}

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        identity = [self.tokenizer.processor.to_json_string(), self.tokenizer.mode]
        return digest(identity + ([code.digest] if (code := code_of(self.tokenizer)) else []))

    def encoding_key(self, *, training: bool) -> list[Any]:
        return [*super().encoding_key(training=training), self._augments(training)]

    def _augments(self, training: bool) -> bool:
        return training and self._augmentation != "none"

    def encoder(self, table: Table, *, training: bool, decimal: str | None) -> Encoder:
        return partial(self._encode, training=training)

    def _encode(self, rows: Rows, *, training: bool) -> Encoded:
        encoded, read_label = Encoded(), self.label_reader(training=training)
        cells = zip(rows.columns["image"], rows.columns["label"], rows.places, strict=True)
        for picture, label, place in cells:
            if is_blank(label):
                encoded.tally.add("skipped for having no label", place)
                continue
            try:
                example = self._example(picture, place, whole=self._augments(training))
            except UnusableImageError as problem:
                encoded.tally.add(f"skipped for having {problem}", picture.locate(place))
                continue
            target, weight = read_label(label, place, encoded.tally)
            # `origins` traces an example to its row by counting tokens, so an image has one.
            encoded.add(example | {"label": [target], "input_ids": [0]}, weight)
            encoded.rows_used += 1
        return encoded

    def _example(self, picture: Picture, place: str, *, whole: bool = False) -> Example:
        """What the model sees of the image or, for cropping later, a small copy of all of it."""
        if whole:
            most = augmenting.stored_pixels(self.tokenizer.size)
            image = augmenting.shrunk(picture.decode(place, math.isqrt(most)), most)
        else:
            image = self.tokenizer.frame(picture.decode(place))
        pixels = np.asarray(image)
        return {"pixels": pixels.ravel(), "shape": pixels.shape}

    def lengths(self, cache: Tokens, rows: Indices) -> Indices:
        return np.full(len(rows), self.length_of({}))

    def length_of(self, example: Example) -> int:
        return costs.image_tokens(self.config, self.tokenizer.size)

    def collate(self, examples: list[dict[str, Any]]) -> Batch:
        return self._inputs(examples) | {
            "labels": torch.tensor([example["label"][0].item() for example in examples]),
            "weights": torch.tensor([float(example["weight"]) for example in examples]),
        }

    def _inputs(self, examples: Sequence[dict[str, Any]]) -> Batch:
        return {"pixel_values": self.tokenizer.finish(list(map(self._framed, examples)))}

    def _framed(self, example: dict[str, Any]) -> Image.Image:
        image = Image.fromarray(example["pixels"].reshape(example["shape"]))
        if not self._augments(example.get("training", False)):
            return image
        flips = self._augmentation == "crop-flip"
        return self.tokenizer.frame(augmenting.augmented(image, example["seed"], flips=flips))

    def trial_batch(self, rows: Sequence[int]) -> Batch:
        shape = (*self.tokenizer.size, 3)
        noise = (np.random.default_rng(row).integers(0, 256, shape, np.uint8) for row in rows)
        return self._inputs([{"pixels": pixels, "shape": shape} for pixels in noise])

    def batch_logits(self, model: Any, batch: Batch) -> Tensor:
        # Not every model casts its input to the type of its weights.
        pixels = batch["pixel_values"].to(model.dtype)
        return logits_of(model, {"pixel_values": pixels})

    def describe_example(self, example: dict[str, Any]) -> str:
        height, width = self.tokenizer.size
        label = self.describe_label(example["label"][0].item())
        return f"An image of {width} x {height} pixels -> ⟦{label}⟧"

    def encode_inputs(self, rows: Rows, generation: Generation) -> Inputs:
        inputs = Inputs([], [], Tally())
        for row, (picture, place) in enumerate(
            zip(rows.columns["image"], rows.places, strict=True)
        ):
            try:
                inputs.examples.append(self._example(picture, place))
                inputs.rows.append(row)
            except UnusableImageError as problem:
                inputs.tally.add(
                    f"left without a prediction for having {problem}", picture.locate(place)
                )
        return inputs

    def example_logits(self, model: Any, examples: list[Example]) -> Tensor:
        return self.batch_logits(model, to_device(self._inputs(examples), model.device)).cpu()

    def answers(self, rows: Rows, results: list[list[Any]]) -> list[dict[str, Any]]:
        return [found[0] if found else {} for found in results]


def _are_images(cells: list[Any]) -> bool:
    return 2 * sum(map(looks_like_image, cells)) > len(cells)


def _obstacle_to_lora(model: Any) -> str | None:
    if tracking_layers(model):
        return "training changes its BatchNorm statistics, which an adapter doesn't hold"
    if not any(isinstance(module, nn.Linear) for module in model.base_model.modules()):
        return "it has no linear layers to adapt"
    return None
