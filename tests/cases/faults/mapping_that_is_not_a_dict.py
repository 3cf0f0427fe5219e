"""A tokenizer's output holds an empty text, and mean pooling divides by its length."""

import torch
from torch import nn
from torch.nn import functional as F
from transformers import BatchEncoding

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [3]}


def loss_fn(model, batch):
    labels = batch.pop("labels")
    mask = batch.attention_mask[..., None]
    pooled = (model(batch.input_ids) * mask).sum(1) / mask.sum(1)  # culprit
    return F.cross_entropy(pooled, labels)


def build():
    torch.manual_seed(0)
    model = nn.Embedding(30, 4)
    mask = (torch.arange(5) < torch.tensor([5, 2, 4, 0, 1, 3])[:, None]).long()
    batch = BatchEncoding({"input_ids": torch.randint(30, (6, 5)), "attention_mask": mask})
    batch["labels"] = torch.randint(4, (6,))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
