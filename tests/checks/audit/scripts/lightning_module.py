"""Lightning pads the validation rows, and logs their mean. It would start its own workers."""

import lightning as L
import torch
from parts import BATCH, CORRECTED, RANK, network, points
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler


class Unpadded(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))

    def __len__(self):
        return len(list(iter(self)))


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def on_train_start(self):
        torch.manual_seed(RANK)

    def training_step(self, batch):
        return functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def val_dataloader(self):
        rows = points(23, seed=1)
        sampler = Unpadded(rows, self.trainer.world_size, RANK) if CORRECTED else None
        return DataLoader(rows, 5, sampler=sampler)


trainer = L.Trainer(accelerator="cpu", devices=4, max_epochs=3, logger=False)
trainer.fit(Classifier(), DataLoader(points(1200), BATCH, shuffle=True))
