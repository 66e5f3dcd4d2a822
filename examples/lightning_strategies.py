"""Show that one LightningModule reaches the same loss with every strategy and data source.

    python examples/lightning_strategies.py --launcher ray
    python examples/lightning_strategies.py --workers 4 --strategies zero2 zero3 --show-files

This needs the lightning and deepspeed extras. The rows are generated, so nothing is downloaded.
"""

import tempfile

import common
import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import isotrain
from isotrain.integrations.lightning import strategy

STRATEGIES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
SOURCES = ["dataloaders", "datamodule", "ray"]
ROWS = {"train": 256, "val": 60}
FEATURES, EPOCHS, GLOBAL_BATCH, MICRO_BATCH = 32, 4, 16, 8


class Regressor(L.LightningModule):
    """An ordinary LightningModule. It needs no isotrain code."""

    def __init__(self, width):
        super().__init__()
        hidden = nn.Sequential(nn.Linear(FEATURES, width), nn.Tanh(), nn.Dropout(0.1))
        self.layers = nn.ModuleList([hidden, nn.Linear(width, 1)])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self(batch["x"]), batch["y"])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self(batch["x"]), batch["y"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(rows("train"), MICRO_BATCH, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows("val"), MICRO_BATCH)


def rows(split):
    points = np.random.default_rng(ROWS[split]).standard_normal((ROWS[split], FEATURES), "float32")
    return [{"x": x, "y": x[:1] - x[1:2]} for x in points]


def fit(name, source, width):
    """Train with one strategy and data source. Return the file names of the last checkpoint."""
    worker = isotrain.current_worker()
    if source == "datamodule":
        data = {"datamodule": Data()}
    else:
        dataset = worker.dataset if source == "ray" else rows
        data = {
            "train_dataloaders": DataLoader(dataset("train"), MICRO_BATCH, shuffle=True),
            "val_dataloaders": DataLoader(dataset("val"), MICRO_BATCH),
        }
    L.seed_everything(0, verbose=False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            strategy=strategy(name, global_batch_size=GLOBAL_BATCH),
            accelerator=worker.device.type,
            max_epochs=EPOCHS,
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Regressor(width), **data)
    saved = worker.latest_checkpoint()
    return sorted(str(file.relative_to(saved)) for file in saved.rglob("[!.]*") if file.is_file())


def main():
    parser = common.flags(__doc__, workers=2)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument(
        "--sources", nargs="+", choices=SOURCES, help="default: all (ray only with --launcher ray)"
    )
    parser.add_argument("--show-files", action="store_true", help="list each checkpoint's files")
    args = parser.parse_args()
    sources = args.sources or (SOURCES if args.launcher == "ray" else SOURCES[:2])
    grid = [(name, source) for name in args.strategies for source in sources]
    width = 8 if args.smoke_test else 256

    with common.ray_if("ray" in sources, args.workers):
        datasets = {}
        if "ray" in sources:
            import ray.data

            datasets = {split: ray.data.from_items(rows(split)) for split in ROWS}
        # Run every combination in one launch, so that the workers start only once.
        result = isotrain.launch(
            lambda: [fit(name, source, width) for name, source in grid],
            datasets=datasets,
            workers=args.workers,
            launcher=args.launcher,
            keep_checkpoints=1,
            quiet=True,
        )

    last_reports = result.history[EPOCHS - 1 :: EPOCHS]
    outcomes = dict(zip(grid, zip(last_reports, result.value, strict=True), strict=True))
    for (name, source), (report, files) in outcomes.items():
        figures = "epoch {epoch}  step {step}  loss {loss:.6f}  val_loss {val_loss:.6f}"
        print(f"{name:6} {source:12}", figures.format(**report))
        if args.show_files:
            print(*(f"    {file}" for file in files), sep="\n")
    return outcomes


if __name__ == "__main__":
    main()
