"""A T5 model that trains in float32 gave NaN under fp16 autocast because one feed-forward output
exceeds 65504."""

import torch
from transformers import T5Config, T5ForConditionalGeneration

EXPECTED = {
    "phase": "forward",
    "op": ["mm", "linear", "matmul"],
    "module": "encoder.block.1.layer.1.DenseReluDense.wo",
    "samples": None,
}


def loss_fn(model, batch):
    with torch.autocast(torch.get_default_device().type, dtype=torch.float16):
        return model(**batch).loss


def build():
    torch.manual_seed(0)
    config = T5Config(
        vocab_size=40,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=2,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    model = T5ForConditionalGeneration(config).train()
    ffn = model.encoder.block[1].layer[1].DenseReluDense
    with torch.no_grad():
        ffn.wi.weight *= 300
        ffn.wo.weight *= 3000
    batch = {"input_ids": torch.randint(2, 40, (8, 6)), "labels": torch.randint(2, 40, (8, 4))}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
