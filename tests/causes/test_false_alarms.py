"""Healthy training of code that other people wrote."""

import pydoc_data.topics

import pytest
import torch
from torch.nn import functional as F

import surefoot
from surefoot._tensors.trees import batch_tensors


def five_steps(module, forward):
    """Return the incidents of five steps, or None if the module has nothing to train."""

    def loss():
        outputs = batch_tensors(module(*forward.args, **forward.kwargs))
        return sum(out.float().square().mean() for out in outputs if out.is_floating_point() and out.numel())

    first = loss()  # which also gives a lazy module its parameters
    if not list(module.parameters()) or not torch.is_tensor(first) or not first.requires_grad or not first.isfinite():
        return None
    optimizer = torch.optim.Adam(module.parameters())
    with surefoot.Guard(module, optimizer, directory=None) as guard:
        for _ in range(5):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    return guard.incidents


def test_five_steps_of_every_module_in_torchs_database_are_silent():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_modules import module_db

    torch.manual_seed(0)
    trained = 0
    for info in module_db:
        samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=True)
        for sample in [sample for sample in samples if sample.forward_input][:2]:
            module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
            if list(module.parameters()) and (incidents := five_steps(module, sample.forward_input)) is not None:
                trained += 1
                assert incidents == [], info.name
    assert trained > 50


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_real_fine_tune_is_silent(name):
    transformers = pytest.importorskip("transformers")
    is_causal = "gpt2" in name
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = (transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    torch.manual_seed(0)
    steps = 120  # long enough for every kind of warning
    text = " ".join(pydoc_data.topics.topics["specialnames"].split())
    batches = torch.tensor(tokenizer(text)["input_ids"][: steps * 24]).view(steps, 2, 12)
    # The embeddings are most of each model, and would be most of the test's time.
    model.train().get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-5, fused=True)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 10, steps)
    with surefoot.Guard(model, optimizer, directory=None) as guard:
        for tokens in batches:
            optimizer.zero_grad()
            if is_causal:
                loss = model(tokens, labels=tokens).loss
            else:  # match the halves of each passage, which leaves the pooler unused
                left, right = F.normalize(model(tokens.view(4, 6))[0].mean(1)).view(2, 2, -1).unbind(1)
                loss = F.cross_entropy(10 * left @ right.T, torch.arange(2))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
    assert [incident for incident in guard.incidents if incident.action != "record"] == []
