"""Generated images for a machine that has neither CIFAR-10 nor a network.

Each shows one of ten figures, in a random place, size and colour, over blotches, noise and a fainter
second figure. Colour says nothing about the class, so a network has to learn shapes: random features
with a trained head do poorly, as they do on the real images.
"""

import numpy as np
import torch

from .dataset import Cifar10, Split

FIGURES = ("disc", "ring", "plus", "cross", "rows", "columns", "rising", "falling", "checks", "triangle")
VARIANTS = 400  # drawings of each figure
BACKGROUNDS = 2_000
CHUNK = 100  # images made at a time, so that the floats in between stay small


def generate(note: str = "") -> Cifar10:
    """The same 50,000 training and 10,000 test images on every call."""
    rng = np.random.default_rng(0)
    figures = np.stack([_draw(name, rng) for name in FIGURES])
    backgrounds = _backgrounds(figures, rng)
    train, test = (_compose(count, figures, backgrounds, rng) for count in (50_000, 10_000))
    return Cifar10(train, test, source="generated", classes=FIGURES, note=note)


def _draw(name: str, rng: np.random.Generator) -> np.ndarray:
    """VARIANTS x 32 x 32 masks of one figure, each moved, scaled and tilted a little."""
    row, column = np.mgrid[:32, :32] - 15.5
    down, right, grow, tilt = rng.uniform(-1, 1, (4, VARIANTS, 1, 1))
    point = (column - 4 * right + 1j * (row - 4 * down)) * np.exp(0.25j * tilt) / (10 + 2 * grow)
    x, y, radius = point.real, point.imag, abs(point)
    u, v = (x + y) / 2**0.5, (x - y) / 2**0.5  # the diagonal axes
    shapes = {
        "disc": radius < 0.7,
        "ring": radius > 0.7,
        "plus": np.minimum(abs(x), abs(y)) < 0.2,
        "cross": np.minimum(abs(u), abs(v)) < 0.2,
        "rows": y % 0.7 < 0.35,
        "columns": x % 0.7 < 0.35,
        "rising": u % 0.7 < 0.35,
        "falling": v % 0.7 < 0.35,
        "checks": (x % 0.9 < 0.45) == (y % 0.9 < 0.45),
        "triangle": (y < 0.5) & (y > 1.7 * abs(x) - 1),
    }
    return (shapes[name] & (radius < 1)).astype(np.float32)


def _backgrounds(figures: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """BACKGROUNDS x 3 x 32 x 32 pixel values that have nothing to do with the label."""
    waves = np.cos(np.outer(np.arange(4), np.linspace(0, np.pi, 32)))
    result = np.empty((BACKGROUNDS, 3, 32, 32), np.float32)
    for image in result:
        blotches = waves.T @ rng.normal(0, 8, (3, 4, 4)) @ waves
        decoy = np.roll(rng.choice(figures.reshape(-1, 32, 32)), rng.integers(32, size=2), axis=(0, 1))
        tint = rng.uniform(-50, 50, (3, 1, 1))
        image[:] = rng.normal(rng.uniform(70, 130, (3, 1, 1)), 14, image.shape) + blotches + tint * decoy
    return result


def _compose(count: int, figures: np.ndarray, backgrounds: np.ndarray, rng: np.random.Generator) -> Split:
    labels = rng.permutation(np.arange(count, dtype=np.int64) % len(FIGURES))
    images = np.empty((count, 3, 32, 32), np.uint8)
    for start in range(0, count, CHUNK):
        masks = figures[labels[start : start + CHUNK], rng.integers(VARIANTS, size=CHUNK)]
        colours = rng.uniform(20, 140, (CHUNK, 3, 1, 1)).astype(np.float32)
        pixels = backgrounds[rng.integers(BACKGROUNDS, size=CHUNK)]
        pixels += colours * masks[:, None]
        images[start : start + CHUNK] = pixels.clip(0, 255, out=pixels)
    return Split(torch.from_numpy(images), torch.from_numpy(labels))
