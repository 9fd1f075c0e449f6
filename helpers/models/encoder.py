"""A small transformer that reads integer word ids, and a task for it."""

import torch
from torch import Tensor, nn

WORDS = 200


class Body(nn.Module):
    """The part that BERT plays: word ids in, one vector per word out."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x)
        return x


class Encoder(nn.Module):
    """A transformer `body`, and a `head` that classifies the mean of its word vectors."""

    def __init__(self, layers: int = 6, width: int = 32) -> None:
        super().__init__()
        self.body = Body(layers, width)
        self.head = nn.Linear(width, 2)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.body(ids).mean(1))


def sentiment_batch(
    size: int, *, seed: int, length: int = 31, device: torch.device | str | None = None
) -> tuple[Tensor, Tensor]:
    """Random sentences of word ids. Even ids are kind words; the label says whether they are the majority."""
    ids = torch.randint(WORDS, (size, length), generator=torch.Generator().manual_seed(seed))
    labels = 2 * (ids % 2 == 0).sum(1) > length
    return ids.to(device), labels.long().to(device)
