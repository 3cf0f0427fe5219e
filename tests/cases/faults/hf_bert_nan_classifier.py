"""The loss was NaN from the first step because the newly added classification head came out of
loading with NaN in it."""

import torch
from transformers import BertConfig, BertForSequenceClassification

EXPECTED = {"phase": "parameter", "tensor": "classifier.weight", "samples": None}


def loss_fn(model, batch):
    return model(**batch).loss


def build():
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=40,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        num_labels=3,
    )
    model = BertForSequenceClassification(config).train()
    model.classifier.weight.data[1, 4] = float("nan")
    mask = (torch.arange(6) < torch.randint(2, 7, (8, 1))).long()
    batch = {
        "input_ids": torch.randint(1, 40, (8, 6)),
        "attention_mask": mask,
        "labels": torch.randint(3, (8,)),
    }
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4), batch, loss_fn
