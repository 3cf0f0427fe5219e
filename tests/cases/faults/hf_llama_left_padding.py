"""A mask of -inf leaves the padded first position of one prompt nothing to attend to."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

EXPECTED = {"phase": "forward", "op": ["softmax"], "samples": [2], "module": "model.layers.0.self_attn"}


def loss_fn(model, batch):
    ids = batch["ids"]
    allowed = torch.ones(6, 6, dtype=torch.bool).tril() & (ids > 0)[:, None, None]
    mask = torch.where(allowed, 0.0, float("-inf"))
    return model(ids, attention_mask=mask, labels=ids).loss  # culprit


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=40, attn_implementation="eager", use_cache=False, **sizes))
    model.gradient_checkpointing_enable()
    batch = {"ids": torch.randint(1, 40, (5, 6))}
    batch["ids"][2, 0] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
