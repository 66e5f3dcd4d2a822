"""Tiny image models built from configs, and generated images whose colour gives the class away."""

import numpy as np
import torch
import transformers
from PIL import Image

CLASSES = ["blue", "green", "red"]
SIDE = 16


def photograph(label, number):
    """Noise with a tint and a bright corner, so that no two orientations are alike."""
    generator = np.random.default_rng([CLASSES.index(label), number])
    height, width = generator.integers(14, 23, 2)
    pixels = generator.integers(0, 120, (height, width, 3), np.uint8)
    pixels[..., 2 - CLASSES.index(label)] += 120
    pixels[:4, :7] = 255
    return Image.fromarray(pixels)


def write_classes(folder, each=4, first=0):
    for label in CLASSES:
        (folder / label).mkdir(parents=True)
        for number in range(first, first + each):
            photograph(label, number).save(folder / label / f"{number}.png")
    return folder


def write_model(folder, family="vit", labels=CLASSES, dropout=0.0, **changes):
    """Without `labels`, the model has no head."""
    settings = {"id2label": dict(enumerate(labels))} if labels else {}
    if family in ("vit", "dinov2"):
        settings |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        settings |= {"image_size": SIDE, "patch_size": 4, "initializer_range": 0.2}
        settings |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        settings |= {"intermediate_size": 24} if family == "vit" else {}
    else:
        settings |= {"hidden_sizes": [8, 16], "depths": [1, 1]}
        settings |= {"embedding_size": 8} if family == "resnet" else {"num_stages": 2}
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageClassification if labels else transformers.AutoModel
    kind.from_config(config).save_pretrained(folder)
    if family == "vit":
        spread = [0.5] * config.num_channels
        size = {"height": SIDE, "width": SIDE}
        processor = transformers.ViTImageProcessorPil(
            size=size, image_mean=spread, image_std=spread
        )
    else:
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": SIDE})
    processor.save_pretrained(folder)
    return folder
