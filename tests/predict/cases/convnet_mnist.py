"""Two 3 x 3 convolutions with batch norm (no affine terms, no running statistics), max pooling and
two linear layers, fp32, batch 2,048 at 28 px, Adadelta, cuDNN 8.0.5 choosing by heuristics.
Printed to 0.01 GiB after an epoch.

The same script in the tutorial's own build (cuDNN 8.9.2) printed 1.90 GiB, in a process that
seems to have held about 0.4 GiB of other tensors. The tutorial puts such differences down to
cuDNN's choice of algorithm, so this case shows a limit, not a target.
"""

import torch
from torch import nn

SOURCE = "github.com/pytorch/tutorials intermediate_source/custom_function_conv_bn_tutorial.py (the unfused network)"
GPU = "RTX 3070"
TORCH = "1.x (cuDNN 8.0.5)"
MEASURED_ALLOCATED = 2_877_628_088
MEASURED_RESERVED = None
AUTOCAST = None
STEPS = 2
TRUST = "low"
ARGUMENTS = {"gpu": "RTX 3070", "steps": 2, "torch_version": "2.13"}


def build():
    def stage(inputs, outputs):
        norm = nn.BatchNorm2d(outputs, affine=False, track_running_stats=False)
        return nn.Conv2d(inputs, outputs, 3, bias=False), norm, nn.ReLU(True)

    model = nn.Sequential(
        *stage(1, 32),
        *stage(32, 64),
        nn.MaxPool2d(2),
        nn.ReLU(True),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.Dropout(0.5),
        nn.ReLU(True),
        nn.Linear(128, 10),
        nn.LogSoftmax(1),
    )
    images = torch.randn(2048, 1, 28, 28)
    labels = torch.randint(10, (2048,))

    def step():
        return nn.functional.nll_loss(model(images), labels)

    return model, step, torch.optim.Adadelta(model.parameters())
