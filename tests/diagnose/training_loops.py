"""What the tests of whole training loops share."""

import linecache

import torch
import torch.nn.functional as F
from torch import nn

from helpers import watch


def mlp(*middle, width=16):
    return nn.Sequential(nn.Linear(8, width), *middle, nn.Tanh(), nn.Linear(width, 3))


def batches(count=14, size=8):
    for _ in range(count):
        x = torch.randn(size, 8)
        yield x, x[:, :3].argmax(1)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model, optimizer=None, count=14):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for x, y in batches(count):
        update(optimizer, F.cross_entropy(model(x), y))


def watched(loop):
    """With no model, as `check` does it: the loop makes its own."""
    with watch() as report:
        loop()
    return report


def blamed_line(finding):
    return linecache.getline(finding.file, finding.line)
