"""The small convolutional network of the accumulation thread."""

from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu


class LeNet(nn.Module):
    """Two convolutions and three linear layers, from 3 x 32 x 32 images to ten logits.

    `norm1` and `norm2` do nothing until a normalisation layer is assigned to them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.norm1: nn.Module = nn.Identity()
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.norm2: nn.Module = nn.Identity()
        self.fc1 = nn.Linear(400, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, 10)

    def forward(self, images: Tensor) -> Tensor:
        maps = max_pool2d(relu(self.norm1(self.conv1(images))), 2)
        maps = max_pool2d(relu(self.norm2(self.conv2(maps))), 2)
        return self.fc3(relu(self.fc2(relu(self.fc1(maps.flatten(1))))))
