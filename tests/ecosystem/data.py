"""Small data that can be learnt. Each kind has a generator of its own, and leaves the global ones alone."""

import math

import torch

CLASSES, WORDS = 4, 20


def _generator(seed):
    return torch.Generator().manual_seed(seed)


def images(count, size=16, seed=0):
    """Stripes in noise, and their labels. The label is the stripes' direction."""
    generator = _generator(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    y, x = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    angles = (labels * math.pi / CLASSES)[:, None, None, None]
    phases = 2 * math.pi * torch.rand(count, 1, 1, 1, generator=generator)
    stripes = torch.sin(x * angles.cos() + y * angles.sin() + phases)
    return stripes + 0.8 * torch.randn(count, 3, size, size, generator=generator), labels


def image_batches(steps, batch_size=16, size=16):
    pixels, labels = images(steps * batch_size, size)
    return list(zip(pixels.split(batch_size), labels.split(batch_size), strict=True))


def counting(count, seed=0):
    """Texts that count upwards in words: a `prompt`, its `right` continuation, and a `wrong` one."""
    draws = torch.randint(WORDS, (count, 3), generator=_generator(seed)).tolist()
    rows = []
    for start, other, length in draws:
        words = [f"w{(start + index) % WORDS}" for index in range(6 + length % 3)]
        wrong = [f"w{(other - 3 * index) % WORDS}" for index in range(3)]
        rows.append({"prompt": " ".join(words[:3]), "right": " " + " ".join(words[3:]), "wrong": " " + " ".join(wrong)})
    return rows
