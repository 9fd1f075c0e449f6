"""Convolutional networks for 3 x 32 x 32 images."""

from collections import OrderedDict

import torch
from torch import Tensor, nn


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    # GroupNorm keeps no running statistics, so running it twice has no side effect.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.GroupNorm(4, outputs)
    )


def conv_chain(depth: int, width: int = 16) -> nn.Sequential:
    """`depth` blocks of two convolutions each. Every block's output is `width` x 32 x 32."""
    return nn.Sequential(
        OrderedDict(
            (
                f"block{index + 1}",
                nn.Sequential(
                    *_conv(width if index else 3, width), nn.ReLU(), *_conv(width, width), nn.ReLU()
                ),
            )
            for index in range(depth)
        )
    )


class Stage(nn.Module):
    """A convolution that sets the size, then a residual one."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.entry = _conv(inputs, outputs, stride)
        self.residual = _conv(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x).relu()
        return (x + self.residual(x)).relu()


class Backbone(nn.Module):
    """A four-stage ResNet that returns every stage's feature map."""

    def __init__(self) -> None:
        super().__init__()
        self.stage1 = Stage(3, 16, stride=2)
        self.stage2 = Stage(16, 16, stride=1)
        self.stage3 = Stage(16, 32, stride=2)
        self.stage4 = Stage(32, 32, stride=1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        map1 = self.stage1(images)
        map2 = self.stage2(map1)
        map3 = self.stage3(map2)
        return map1, map2, map3, self.stage4(map3)


class Neck(nn.Module):
    """Shrinks each feature map to 2 x 2 pixels, and mixes the four results."""

    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear((16 + 16 + 32 + 32) * 4, 32)

    def forward(self, *maps: Tensor) -> Tensor:
        small = [nn.functional.avg_pool2d(features, features.shape[-1] // 2) for features in maps]
        return self.mix(torch.cat(small, dim=1).flatten(1))


class PyramidNet(nn.Module):
    """Backbone, neck and head: the layout of an object detector, shrunk to classify CIFAR-10."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = Backbone()
        self.neck = Neck()
        self.head = nn.Linear(32, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.neck(*self.backbone(images)))


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor, *more: Tensor) -> Tensor:
        return self.weight * (torch.cat([x, *more]) if more else x)


class MiniaturePyramid(nn.Module):
    """`PyramidNet`'s six parts, each a product with one weight, for a graph that is small enough to read."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.ModuleDict({f"stage{number}": _Scale() for number in (1, 2, 3, 4)})
        self.neck, self.head = _Scale(), _Scale()
