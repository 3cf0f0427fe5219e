"""The training steps that are measured. Each builder returns the same weights and batch every time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Workload(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: Any
    loss_fn: Callable[[nn.Module, Any], torch.Tensor]
    max_grad_norm: float | None = None

    def step(self) -> None:
        """Run one plain training step."""
        self.optimizer.zero_grad()
        self.loss_fn(self.model, self.batch).backward()
        self.clip()
        self.optimizer.step()

    def clip(self) -> None:
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)


def classification_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def gpt2(*, layers=4, width=256, heads=4, vocabulary=2048, batch_size=8, length=128, device="cpu") -> Workload:
    """The reference GPT-2 (3.7 million parameters), in float32 with AdamW and gradient clipping."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {
        "n_layer": layers,
        "n_embd": width,
        "n_head": heads,
        "vocab_size": vocabulary,
        "n_positions": length,
    }
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
    model.loss_type = "ForCausalLM"
    model.to(device).train()
    tokens = torch.randint(vocabulary, (batch_size, length), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return Workload(model, optimizer, tokens, lambda model, tokens: model(tokens, labels=tokens).loss, 1.0)


def host_bound_gpt2() -> Workload:
    """GPT-2-small's tensors and kernel launches with almost no arithmetic, so it shows what Python costs a GPU step."""
    work = gpt2(layers=12, width=8, heads=2, vocabulary=32, batch_size=1, length=8)
    return work._replace(optimizer=torch.optim.AdamW(work.model.parameters(), lr=1e-4, fused=True))


def resnet18() -> Workload:
    """ResNet-18 (11.2 million parameters) on 8 images of 224 x 224, with SGD, momentum and gradient clipping."""
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
    model = ResNetForImageClassification(config).train()
    batch = (torch.randn(8, 3, 224, 224), torch.randint(10, (8,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    return Workload(model, optimizer, batch, lambda model, batch: model(batch[0], labels=batch[1]).loss, 1.0)


def mlp(*, width=128, batch_size=32) -> Workload:
    """A small classifier (26,000 parameters) with AdamW and gradient clipping, on which Python's overhead dominates."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    batch = (torch.randn(batch_size, 64), torch.randint(10, (batch_size,)))
    return Workload(model, torch.optim.AdamW(model.parameters(), lr=1e-3), batch, classification_loss, 1.0)
