"""Every way to guard a run names the same corrupt row in each epoch."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from surefoot import Guard
from tests.data.runs import BAD, EPOCHS, SCENARIOS, Regressor, rows, shown, train, train_accelerated
from tests.distributed.launching import assert_passed, launch_scenarios

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process .* fork")


@pytest.fixture(autouse=True)
def _leave_no_settings():
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("watch", [False, True], ids=["one line", "watch"])
@pytest.mark.parametrize(
    ("loader", "loop"),
    [
        ({"shuffle": True}, {}),
        ({"shuffle": True, "num_workers": 1, "persistent_workers": True}, {}),
        ({"sampler": SubsetRandomSampler(range(8, 24))}, {}),
        ({"shuffle": True}, {"accumulate": 4}),
        ({"shuffle": True}, {"wrap": nn.Module.double}),
    ],
    ids=["shuffled", "workers", "sampler", "accumulation", "cast"],
)
def test_plain_loops(loader, loop, watch):
    guard = train(DataLoader(rows(), 4, **loader), watch=watch, directory=None, **loop)
    assert guard.bad_samples == {BAD: EPOCHS}
    assert f"That row has now failed {EPOCHS} times.\n  Row 13: id=113" in str(guard.incidents[-1])


def test_every_repeat_is_counted_after_incidents_stop_being_saved():
    guard = train(DataLoader(Subset(rows(), range(10, 18)), 2, shuffle=True), epochs=8, max_incidents=2)
    assert guard.bad_samples == {3: 8}
    result = shown()
    assert (result["bad_samples"], result["base_indices"], len(result["incidents"])) == ({"3": 8}, {"3": BAD}, 2)


def test_two_micro_batches_that_fail_in_one_step_are_both_counted():
    guard = train(DataLoader(rows(bad=(2, BAD)), 4), accumulate=4, directory=None)
    assert guard.bad_samples == {2: EPOCHS, BAD: EPOCHS}


def test_a_finite_outlier_is_named():
    data = rows(bad=())
    data[29]["labels"] = torch.tensor([1e9])
    guard = train(DataLoader(data, 2), on_spike="skip", directory=None)
    assert guard.bad_samples == {29: EPOCHS}


def test_private_rows_are_shown_nowhere(caplog):
    guard = train(DataLoader([{**row, "name": "Ada"} for row in rows()], 4), save_batch=False)
    stored = "".join(path.read_text() for path in Path("incidents").rglob("*.json*"))
    assert "Ada" not in caplog.text + stored + json.dumps(guard.state_dict())
    assert guard.bad_samples == {BAD: EPOCHS}


def test_a_loop_that_draws_its_own_batches_gets_no_index():
    data, model = torch.stack([row["x"] for row in rows()]), Regressor()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with Guard(model, optimizer, on_fault="skip", directory=None) as guard:
        for indices in torch.randperm(32).split(4):
            optimizer.zero_grad()
            model(data[indices], torch.ones(4, 1))["loss"].backward()
            optimizer.step()
    assert (guard.counts["skips"], guard.bad_samples) == (1, {})


@pytest.mark.parametrize("options", [{}, {"skip": 2}, {"dispatch_batches": True}], ids=str)
def test_accelerate(options):
    assert train_accelerated(**options).bad_samples == {BAD: EPOCHS}


def test_lightning():
    import lightning

    from surefoot.integrations.lightning import GuardCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Regressor()

        def training_step(self, batch):
            return self.net(batch["x"], batch["labels"])

        def validation_step(self, batch):
            self.net(batch["x"], batch["labels"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callback = GuardCallback(on_fault="skip", max_skip_share=1)
    trainer = lightning.Trainer(
        max_epochs=EPOCHS, callbacks=[callback], accelerator="cpu", val_check_interval=1, **quiet
    )
    # The bad row is in the first batch, which the worker is asked for before training starts.
    loader = DataLoader(rows(), 4, sampler=range(12, 24), num_workers=1, persistent_workers=True)
    trainer.fit(Module(), loader, DataLoader(rows(bad=())[:4], 4))
    assert shown()["bad_samples"] == {str(BAD): EPOCHS}


def hugging_face_incidents(model, data, **arguments):
    import transformers

    from surefoot.integrations.huggingface import GuardCallback

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    parts = {name: arguments.pop(name, None) for name in ("processing_class", "data_collator")}
    settings = transformers.TrainingArguments("out", num_train_epochs=EPOCHS, **quiet, **arguments)
    callback = GuardCallback(on_fault="skip", max_skip_share=1)
    transformers.Trainer(model, settings, train_dataset=data, callbacks=[callback], **parts).train()
    return callback.incidents


def test_the_hugging_face_trainer_with_accumulation_shows_a_column_that_it_drops():
    incidents = hugging_face_incidents(
        Regressor(), rows(), per_device_train_batch_size=4, gradient_accumulation_steps=3
    )
    assert [incident.diagnosis.dataset_indices for incident in incidents] == [[BAD]] * EPOCHS
    assert [incident.diagnosis.rows[0].preview for incident in incidents] == ["id=113"] * EPOCHS


def test_the_hugging_face_trainer_decodes_the_tokens():
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(["pad", "the", "cat", "sat"])}, "pad")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1))
    data = [{"input_ids": [1, 2, 3][: 2 + n % 2], "labels": [1, 2, 3][: 2 + n % 2]} for n in range(4)]
    data[3]["labels"] = [-100] * 3
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    incidents = hugging_face_incidents(
        model, data, per_device_train_batch_size=1, processing_class=tokenizer, data_collator=collator
    )
    assert "Row 3: tokens='the cat sat'" in str(incidents[-1])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch_scenarios(2, "tests.data.runs", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(results, name):
    assert_passed(results, name)
