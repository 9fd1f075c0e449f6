"""A generator's loss reuses the critic's scores from before the critic was updated.
Its backward pass needs weights that the optimizer has overwritten."""

import torch
from torch import nn

KIND = "watch"
EXPECT = "stale-graph"


def build(fixed: bool):
    torch.manual_seed(0)
    generator, critic = nn.Linear(3, 6), nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
    for_generator, for_critic = (
        torch.optim.Adam(generator.parameters()),
        torch.optim.Adam(critic.parameters()),
    )

    def loop():
        for _ in range(10):
            fake = generator(torch.randn(8, 3))
            scores = critic(fake.detach() if fixed else fake)
            for_critic.zero_grad()
            (scores.mean() - critic(torch.randn(8, 6)).mean()).backward(retain_graph=not fixed)
            for_critic.step()  # culprit
            if fixed:
                scores = critic(fake)
            for_generator.zero_grad()
            (-scores.mean()).backward()
            for_generator.step()

    return nn.ModuleList([generator, critic]), loop
