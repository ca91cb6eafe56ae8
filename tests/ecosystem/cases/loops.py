"""Loops that users write around a library's models, losses and optimizers."""

from functools import partial

import accelerate
import diffusers
import schedulefree
import timm
import timm.loss
import timm.optim
import timm.scheduler
import timm.utils
import torch
import torch.nn.functional as F
import torch_geometric as pyg
from torch import nn

from tests.ecosystem.data import CLASSES, image_batches, images
from tests.ecosystem.rig import Case

EPOCH = 10


def resnet():
    return timm.create_model("test_resnet", num_classes=CLASSES)


def vit():
    return timm.models.VisionTransformer(
        16, 4, num_classes=CLASSES, embed_dim=32, depth=2, num_heads=2, drop_path_rate=0.1
    )


def classify(watch, model, optimizers, steps, after_step=lambda step: None):
    losses, criterion = [], timm.loss.LabelSmoothingCrossEntropy()
    with watch.attach(model, optimizers) as monitor:
        for step, (x, y) in enumerate(image_batches(steps), 1):
            loss = criterion(model(x), y)
            loss.backward()
            monitor.observe(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            after_step(step)
            losses.append(loss.item())
            if step % EPOCH == 0:
                monitor.end_epoch()
    return losses


def with_ema(watch, steps, model, optimizer, schedule):
    def after_step(step):
        ema.update(model, step)
        scheduler.step_update(step)

    model = model()
    optimizer = timm.optim.create_optimizer_v2(model, optimizer, lr=2e-3, weight_decay=0.05)
    sizes = {"num_epochs": steps, "warmup_epochs": 5, "decay_epochs": steps // 2, "updates_per_epoch": 1}
    scheduler, _ = timm.scheduler.create_scheduler_v2(optimizer, schedule, step_on_epochs=False, **sizes)
    ema = timm.utils.ModelEmaV3(model, decay=0.9)
    watch.follow(model, ema)
    return classify(watch, model, [optimizer], steps, after_step)


def muon(watch, steps):
    watch.follow(model := vit())
    hidden = {name for name, x in model.named_parameters() if x.ndim == 2 and name.startswith("blocks")}
    matrices, others = (
        [x for name, x in model.named_parameters() if (name in hidden) == is_hidden] for is_hidden in (True, False)
    )
    return classify(watch, model, [torch.optim.Muon(matrices, lr=5e-3), torch.optim.AdamW(others, lr=1e-3)], steps)


def schedule_free(watch, steps, make):
    def evaluate(step):
        if step % EPOCH == 0:
            model.eval()
            optimizer.eval()  # puts the average in place of the weights
            with torch.no_grad():
                x, y = images(32, seed=1)
                held_out.append(F.cross_entropy(model(x), y).item())
            model.train()
            optimizer.train()

    watch.follow(model := vit())
    optimizer, held_out = make(model.parameters()), []
    optimizer.train()
    return classify(watch, model, [optimizer], steps, evaluate), held_out


def diffusion(watch, steps):
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    unet = diffusers.UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    noise_schedule, ema = diffusers.DDPMScheduler(100), diffusers.training_utils.EMAModel(unet.parameters())
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
    scheduler = diffusers.optimization.get_scheduler("cosine", optimizer, num_warmup_steps=5, num_training_steps=steps)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    unet, optimizer, scheduler = accelerator.prepare(unet, optimizer, scheduler)
    watch.follow(unet)
    losses = []
    with watch.attach(unet, optimizer) as monitor:
        for clean, _ in image_batches(2 * steps, batch_size=4, size=8):
            noise, times = torch.randn_like(clean), torch.randint(100, (len(clean),))
            with accelerator.accumulate(unet):
                loss = F.mse_loss(unet(noise_schedule.add_noise(clean, noise, times), times).sample, noise)
                accelerator.backward(loss)
                monitor.observe(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(unet.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                ema.step(unet.parameters())
            losses.append(loss.item())
    ema.copy_to(unet.parameters())
    return losses


def on_graphs(watch, model, batches, loss_of):
    watch.follow(model)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=5e-3, weight_decay=5e-4), []
    with watch.attach(model, optimizer) as monitor:
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_of(model(batch.x, batch.edge_index), batch)
            loss.backward()
            monitor.observe(loss)
            optimizer.step()
            losses.append(loss.item())
    return losses


def nodes(watch, steps):
    """Every step takes the whole graph, as is usual for a small one."""
    graph = pyg.datasets.KarateClub()[0]
    model = pyg.nn.GCN(-1, 16, 2, CLASSES, dropout=0.2)  # whose first layer is lazy
    return on_graphs(
        watch, model, [graph] * steps, lambda out, x: F.cross_entropy(out[x.train_mask], x.y[x.train_mask])
    )


def graphs(watch, steps):
    """The label is how dense the graph is."""
    data = []
    for label in torch.randint(CLASSES, (8 * steps,)).tolist():
        size = int(torch.randint(8, 14, ()))
        edges = pyg.utils.erdos_renyi_graph(size, 0.2 + 0.2 * label)
        features = torch.cat([pyg.utils.degree(edges[0], size)[:, None] / 4, torch.randn(size, 3)], 1)
        data.append(pyg.data.Data(features, edges, y=label))
    model = pyg.nn.GAT(4, 16, 2, CLASSES, heads=2, norm="batch_norm")
    batches = pyg.loader.DataLoader(data, batch_size=8)
    return on_graphs(watch, model, batches, lambda out, x: F.cross_entropy(pyg.nn.global_mean_pool(out, x.batch), x.y))


def _wrapped_sgd(parameters):
    return schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters, lr=0.05))


CASES = [
    Case("timm resnet ema cosine", partial(with_ema, model=resnet, optimizer="adamw", schedule="cosine")),
    Case("timm vit lamb ema step", partial(with_ema, model=vit, optimizer="lamb", schedule="step")),
    Case("timm lookahead", partial(with_ema, model=resnet, optimizer="lookahead_adam", schedule="tanh")),
    Case("muon beside adamw", muon),
    Case("schedule-free", partial(schedule_free, make=partial(schedulefree.AdamWScheduleFree, warmup_steps=5))),
    Case("schedule-free wrapper", partial(schedule_free, make=_wrapped_sgd)),
    Case("diffusers under accelerate", diffusion),
    Case("pyg nodes", nodes),
    Case("pyg graphs", graphs),
]
