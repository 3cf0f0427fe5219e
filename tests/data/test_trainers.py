"""Under the Hugging Face Trainer and TRL, which change the dataset, a row is known by its id and its text."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.data.runs import BAD, Regressor, rows, shown
from tests.data.test_guarded_runs import hugging_face_incidents


@pytest.fixture(autouse=True)
def _leave_no_settings():
    with mock.patch.dict(os.environ, CI="1"):  # with which TRL sends no telemetry
        yield


def test_an_id_column_that_the_trainer_removes_is_shown():
    import datasets

    records = [{"x": row["x"].tolist(), "labels": row["labels"].tolist(), "uid": f"u{row['id']}"} for row in rows()]
    data = datasets.Dataset.from_list(records).select(range(31, 1, -1))
    (row,) = hugging_face_incidents(Regressor(), data, per_device_train_batch_size=4)[0].diagnosis.rows
    assert (row.dataset, row.index, row.id) == ("trainer.train_dataset (Dataset, 30 rows)", 31 - BAD, f"u{100 + BAD}")


def fine_tune(*, save_batch=True, **settings):
    """Row 6 has a token whose embedding is NaN, and row 2 has no room for its completion."""
    import datasets
    import tokenizers
    import transformers
    import trl

    from surefoot.integrations.huggingface import GuardCallback

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"</s>": 0, "the": 1, "cat": 2, "zebra": 3, "?": 4}, unk_token="?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", pad_token="</s>")
    records = [{"id": f"doc-{n}", "prompt": "the " * (1 + n % 3) + "the", "completion": " cat"} for n in range(10)]
    records[2]["prompt"], records[6]["completion"] = " ".join(["the"] * 30), " zebra cat"
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=5, **sizes))
    model.get_input_embeddings().requires_grad_(False).weight[3] = torch.nan
    callback = GuardCallback(on_fault="skip", max_skip_share=1, save_batch=save_batch)
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    config = trl.SFTConfig("out", num_train_epochs=1, **{"max_length": 16} | quiet | settings)
    data = datasets.Dataset.from_list(records)
    trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[callback])
    trainer.train()
    trainer.save_state()
    return next(incident for incident in callback.incidents if incident.kind == "fault")


@pytest.mark.parametrize("size", [1, 4])
def test_a_row_of_a_dataset_that_trl_has_filtered_is_known_by_its_id(size):
    incident = fine_tune(per_device_train_batch_size=size)
    assert "Row 5: id='doc-6'" in str(incident)
    assert "Rows are counted in trainer.train_dataset (Dataset, 9 rows)." in str(incident)
    assert [(row["index"], row["id"]) for row in shown()["bad_rows"]] == [(5, "doc-6")]
    state = Path("out/trainer_state.json").read_text()
    assert json.loads(state)["stateful_callbacks"]["surefoot"]["bad_samples"] == {"5": 1}
    assert "doc-6" not in state
    assert "zebra" not in state


@pytest.mark.parametrize(
    "settings",
    [
        {"packing": True, "per_device_train_batch_size": 1},
        {"packing": True, "per_device_train_batch_size": 2},
        {"packing": True, "packing_strategy": "wrapped", "per_device_train_batch_size": 2},
        {"padding_free": True, "max_length": None, "per_device_train_batch_size": 4},
    ],
    ids=str,
)
def test_packed_rows_show_their_text(settings):
    assert "zebra" in str(fine_tune(**settings))
    assert "zebra" in shown()["bad_rows"][0]["preview"]


def test_private_rows_leave_neither_id_nor_text(caplog):
    fine_tune(save_batch=False, per_device_train_batch_size=4)
    stored = caplog.text + "".join(path.read_text() for path in Path("incidents").rglob("*.json*"))
    assert [row["index"] for row in shown()["bad_rows"]] == [5]
    assert "doc-6" not in stored
    assert "zebra" not in stored
