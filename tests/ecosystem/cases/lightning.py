"""Lightning, with its own callbacks and with lightly's self-supervised methods."""

import copy
from functools import partial

import lightly.loss
import timm.optim
import torch
import torch.nn.functional as F
from lightly.models import modules, utils
from lightning.pytorch import LightningModule, callbacks
from torch import nn

from tests.ecosystem.cases.loops import EPOCH, resnet
from tests.ecosystem.data import CLASSES, image_batches
from tests.ecosystem.rig import Case
from tests.support.training import ListLogger, loader, make_trainer


def backbone():
    model = resnet()
    model.reset_classifier(0)
    return model


class Classifier(LightningModule):
    def __init__(self, optimizer="adamw"):
        super().__init__()
        self.backbone = backbone()
        self.head = nn.Linear(self.backbone.num_features, CLASSES)
        self.optimizer_name = optimizer

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("user/loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("user/accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return timm.optim.create_optimizer_v2(
            [x for x in self.parameters() if x.requires_grad], self.optimizer_name, 2e-3
        )


def _views(x):
    return [x.roll(int(torch.randint(4, ())), -1) + 0.5 * torch.randn_like(x) for _ in range(2)]


class SimCLR(LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = backbone()
        self.projection = modules.SimCLRProjectionHead(self.backbone.num_features, 32, 16)
        self.criterion = lightly.loss.NTXentLoss()

    def training_step(self, batch):
        loss = self.criterion(*(self.projection(self.backbone(view)) for view in _views(batch[0])))
        self.log("user/loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.03, momentum=0.9)


class MoCo(SimCLR):
    """Its step moves a second encoder, and fills a bank of negatives."""

    def __init__(self):
        super().__init__()
        self.projection = modules.MoCoProjectionHead(self.backbone.num_features, 32, 16)
        self.key_encoder = copy.deepcopy(nn.Sequential(self.backbone, self.projection))
        utils.deactivate_requires_grad(self.key_encoder)
        self.criterion = lightly.loss.NTXentLoss(memory_bank_size=(64, 16))

    def training_step(self, batch):
        utils.update_momentum(self.backbone, self.key_encoder[0], 0.9)
        utils.update_momentum(self.projection, self.key_encoder[1], 0.9)
        query, key = _views(batch[0])
        loss = self.criterion(self.projection(self.backbone(query)), self.key_encoder(key).detach())
        self.log("user/loss", loss)
        return loss


class Stream:
    """New batches in every epoch."""

    def __init__(self, steps):
        self._batches = iter(image_batches(steps + EPOCH))

    def __len__(self):
        return EPOCH

    def __iter__(self):
        return (next(self._batches) for _ in range(EPOCH))


def fit(watch, steps, module, callback=None):
    watch.follow(module := module())
    own = [callback()] if callback else []
    options = {"logger": (logger := ListLogger()), "log_every_n_steps": 1, "max_epochs": steps // EPOCH}
    held_out = loader(image_batches(steps + EPOCH + 1)[-1:]) if isinstance(module, Classifier) else None
    make_trainer(*own, *watch.for_lightning(), gradient_clip_val=1.0, **options).fit(module, Stream(steps), held_out)
    return [(step, key, value) for step, row in logger.rows for key, value in row.items() if key.startswith("user/")]


CASES = [
    Case(
        "lightning backbone finetuning",
        partial(fit, module=Classifier, callback=partial(callbacks.BackboneFinetuning, 1)),
    ),
    Case(
        "lightning swa",
        partial(fit, module=Classifier, callback=partial(callbacks.StochasticWeightAveraging, 1e-3, 2, 1)),
    ),
    Case("lightning ema", partial(fit, module=Classifier, callback=partial(callbacks.EMAWeightAveraging, decay=0.9))),
    Case("lightning lookahead", partial(fit, module=partial(Classifier, "lookahead_adam"))),
    Case("lightly simclr", partial(fit, module=SimCLR)),
    Case("lightly moco", partial(fit, module=MoCo)),
]
