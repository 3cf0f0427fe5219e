"""TRL's trainers with LoRA, on a model in which one token's embedding is NaN."""

import math

import datasets
import peft
import pytest
import tokenizers
import transformers
import trl

from surefoot import all_finite
from surefoot.integrations.huggingface import GuardCallback
from tests.guard.rigs import seed_everything
from tests.integrations.entry_points import forget_accelerate

WORDS = ["<pad>", "<end>", "say", "yes", "no", "one", "two", "zebra"]
BAD_ROW = 3


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")  # or each trainer reports itself to the Hugging Face Hub


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def train(kind, data, config=None, bad_token=True, drop_samples=False, **arguments):
    forget_accelerate()
    seed_everything()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, bos_token_id=1, eos_token_id=1, **sizes)
    )
    if bad_token:
        model.model.embed_tokens.weight.data[WORDS.index("zebra")] = math.nan
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": 2, "num_train_epochs": 1, "logging_steps": 3} | (config or {})
    callback = GuardCallback(on_fault="skip", drop_samples=drop_samples, directory=None)
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")("output", **settings),
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2),
        callbacks=[callback],
        **arguments,
    )
    trainer.train()
    assert all_finite([parameter for parameter in trainer.model.parameters() if parameter.requires_grad])
    return trainer.state.log_history[0], callback.incidents


def answers():
    return ["zebra no" if row == BAD_ROW else ["one no", "two no", "no no"][row % 3] for row in range(6)]


every_trainer = pytest.mark.parametrize(
    ("kind", "metric", "data"),
    [
        ("SFT", "entropy", [{"text": f"say {answer}"} for answer in answers()]),
        ("DPO", "rewards/margins", [{"prompt": "say ", "chosen": "yes", "rejected": each} for each in answers()]),
    ],
)


@every_trainer
def test_a_bad_row_is_dropped_and_stays_out_of_the_metrics(kind, metric, data):
    config = {"num_train_epochs": 3, "logging_steps": 9}
    entry, incidents = train(kind, data, config, drop_samples=True)
    assert metric in entry
    assert all_finite(entry)
    assert [(each.action, each.dropped) for each in incidents] == [("drop", 1)] * 3
    assert entry["surefoot/dropped_samples"] == 3


@every_trainer
def test_a_skipped_step_stays_out_of_the_metrics(kind, metric, data):
    entry, (incident,) = train(kind, data)
    assert metric in entry
    assert all_finite(entry)
    assert incident.action == "skip"
    assert incident.diagnosis.dataset_indices == [BAD_ROW] or BAD_ROW in incident.diagnosis.batch_indices


def test_grpo_skips_an_infinite_reward_and_does_not_generate_again_to_explain_it():
    calls = []

    def reward(completions, **_):
        calls.append(completions)
        return [math.inf if len(calls) == 2 else len(calls), 0.0]

    config = {"num_generations": 2, "max_completion_length": 3, "generation_kwargs": {"min_new_tokens": 3}}
    config["scale_rewards"] = "none"  # scaled, the advantages would be NaN, which TRL replaces by 0
    entry, (incident,) = train("GRPO", [{"prompt": "say one"}] * 3, config, bad_token=False, reward_funcs=reward)
    assert len(calls) == 3
    assert entry["reward"] == (1 / 2 + 3 / 2) / 2
    assert all_finite(entry)
    assert (incident.step, incident.action, incident.diagnosis.phase) == (1, "skip", "forward")
    assert incident.diagnosis.reproduced
