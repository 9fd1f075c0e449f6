"""Qwen3-0.6B without its language head, bf16 weights under bf16 autocast, rank-16 fp32 LoRA
(dropout 0.05) on the four attention projections, gradient checkpointing, SDPA with an all-ones
mask, batch 1 x 512. A small fp32 head scores 17 positions; AdamW. Measured with transformers
5.19 and peft 0.21, to 0.1 MiB.

The optimizer's first step, in a process that had run inference before; the cache was emptied
just before, so the reserved figure is that of one step. Kept alive: the 17 selected hidden
states.
"""

import torch
from torch import nn
from transformers import AutoModel, Qwen3Config

SOURCE = (
    "github.com/Parthiban1805/gpu-decision-engine scripts/vram_probe.py and its generated environment report"
)
GPU = "RTX 3060 (Windows)"
TORCH = "2.14.1"
MEASURED_ALLOCATED = 1_308_413_133
MEASURED_RESERVED = 1_356_857_344
AUTOCAST = "bfloat16"
STEPS = 1
TRUST = "high"
ARGUMENTS = {"gpu": "RTX 3060", "steps": 1, "torch_version": "2.14", "system": "windows"}


class LowRank(nn.Module):
    """A frozen linear layer plus an fp32 adapter, with the same intermediate tensors as peft's."""

    def __init__(self, frozen, rank, dropout):
        super().__init__()
        self.frozen = frozen
        self.drop = nn.Dropout(dropout)
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x):
        y = self.frozen(x)
        dtype = y.dtype
        x = x.float()
        y = y + self.up(self.down(self.drop(x))) * 2.0
        return y.to(dtype)


def adapt(decoder, rank, dropout):
    for layer in decoder.layers:
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(layer.self_attn, name, LowRank(getattr(layer.self_attn, name), rank, dropout))


def build():
    config = Qwen3Config(
        vocab_size=151_936,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
    )
    body = AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    body.requires_grad_(False)
    adapt(body, rank=16, dropout=0.05)
    body.gradient_checkpointing_enable({"use_reentrant": False})
    body.enable_input_require_grads()
    scorer = nn.Sequential(nn.Linear(1024, 256), nn.GELU(), nn.Linear(256, 1))
    model = nn.ModuleList([body, scorer]).train()
    tokens = torch.randint(config.vocab_size, (1, 512))
    mask = torch.ones(1, 512, dtype=torch.long)
    places = torch.arange(17) * 31
    labels = torch.randint(17, (1,))
    kept = {}

    def step():
        kept.clear()
        with torch.autocast("cuda", dtype=torch.bfloat16):
            kept["states"] = body(input_ids=tokens, attention_mask=mask).last_hidden_state[:, places]
            scores = scorer(kept["states"].float())[..., 0]
        return nn.functional.cross_entropy(scores, labels)

    return model, step, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
