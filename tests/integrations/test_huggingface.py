"""What is particular to the Hugging Face Trainer: its logs, its checkpoints and its ways to compute a loss."""

import json
import math
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback

from surefoot import TrainingDiverged, all_finite
from surefoot.integrations.huggingface import GuardCallback
from tests.guard.rigs import make_batches, plain, seed_everything, state_of, without
from tests.integrations.entry_points import (
    AfterUpdate,
    HuggingFaceRun,
    Repeatable,
    failing_at,
    forget_accelerate,
    in_order,
    training_arguments,
)


def logged(run, name):
    return [entry[name] for entry in run.trainer.state.log_history if name in entry]


def test_a_healthy_run_with_the_trainers_own_optimizer_and_scheduler_gets_no_new_warning(recwarn):
    warnings.simplefilter("always")
    seen = []
    for guard in (None, {}):
        run = HuggingFaceRun(guard=guard)
        run.optimizer = run.scheduler = None
        run.build(make_batches(3)).trainer.pop_callback(AfterUpdate)
        run.trainer.train()
        seen.append({str(warning.message) for warning in recwarn})
    assert seen[1] == seen[0]


class TestLogging:
    @pytest.mark.parametrize("accumulate", [1, 2])
    @pytest.mark.parametrize("hide_nan", [True, False])
    def test_a_skipped_step_is_left_out(self, accumulate, hide_nan):
        faults, settings = {0: "input", 5: "backward"}, {"logging_steps": 1, "logging_nan_inf_filter": hide_nan}
        batches = make_batches(8, faults)
        clean = HuggingFaceRun(accumulate=accumulate, clip=1).train(without(batches, faults, accumulate), **settings)
        run = HuggingFaceRun(guard={}, accumulate=accumulate, clip=1).train(batches, **settings)
        for name in ("loss", "grad_norm", "learning_rate", "train_loss"):
            assert logged(run, name) == logged(clean, name)

    def test_a_mean_over_several_steps_is_of_the_good_ones(self):
        batches = make_batches(4, {3: "input"})
        (mean,) = logged(HuggingFaceRun().train(batches[:3], logging_steps=3), "loss")
        run = HuggingFaceRun(guard={}).train(batches, logging_steps=4)
        assert logged(run, "loss") == [mean]
        assert all_finite(run.trainer.state.log_history)

    def test_counts_reach_the_reporting_callbacks(self):
        HuggingFaceRun(guard={}).train(make_batches(6, {2: "input"}), logging_steps=2, report_to="tensorboard")
        (file,) = Path().rglob("events.out.*")
        events = EventAccumulator(str(file)).Reload().Scalars("train/surefoot/skips")
        assert [(event.step, event.value) for event in events] == [(2, 0), (4, 1), (6, 1), (6, 1)]

    def test_a_stop_is_logged(self):
        run = HuggingFaceRun(guard={"on_fault": "stop"})
        with pytest.raises(TrainingDiverged):
            run.train(make_batches(3, {1: "input"}))
        assert logged(run, "surefoot/faults") == [1]

    def test_a_replay_neither_logs_nor_adds_to_a_subclasss_tallies(self):
        class Tallying(Trainer):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.calls, self.metrics = 0, {"train": []}

            def compute_loss(self, model, inputs, **kwargs):
                self.calls += 1
                self.metrics["train"].append(self.calls)
                self.log({"call": self.calls})
                return super().compute_loss(model, inputs, **kwargs)

        run = HuggingFaceRun(guard={}).train(make_batches(3, {1: "input"}), trainer_class=Tallying)
        assert logged(run, "call") == run.trainer.metrics["train"] == [1, 2, 3]
        assert run.incidents[0].diagnosis.samples == [2]


class TestCheckpoints:
    @pytest.mark.parametrize("accumulate", [1, 2])
    def test_a_run_resumes_exactly_while_it_warms_up_after_a_rollback(self, accumulate):
        options = {"on_fault": "rollback", "max_consecutive_skips": 1, "rewarm_steps": 30}
        batches = make_batches(30 * accumulate, {step * accumulate: "input" for step in (4, 16, 17, 24)})
        settings = {"save_strategy": "steps", "save_steps": 20}
        whole = HuggingFaceRun(guard=options, accumulate=accumulate).train(batches, **settings)
        expected = whole.state()
        resumed = HuggingFaceRun(guard=options, accumulate=accumulate).build(batches, **settings)
        resumed.trainer.train("output/checkpoint-20")
        assert resumed.state() == expected
        assert [(i.step, i.action) for i in resumed.incidents] == [
            (4, "skip"),
            (16, "skip"),
            (17, "rollback"),
            (24, "skip"),
        ]
        states = [run.trainer.state.stateful_callbacks["surefoot"] for run in (whole, resumed)]
        for part in ("counts", "detector", "rate", "tally"):
            assert plain(states[0][part]) == plain(states[1][part])

    def test_a_checkpoint_from_an_unguarded_run_is_taken_up_at_its_step(self):
        batches = make_batches(6, {4: "input"})
        HuggingFaceRun().train(batches[:3], save_strategy="epoch")
        run = HuggingFaceRun(guard={}).build(batches)
        run.trainer.train("output/checkpoint-3")
        assert [incident.step for incident in run.incidents] == [4]

    def test_the_checkpoint_of_a_skipped_step_is_clean_and_holds_its_incident(self):
        HuggingFaceRun(guard={}).train(make_batches(2, {1: "input"}), save_strategy="steps", save_steps=1)
        assert all_finite(load_file("output/checkpoint-2/model.safetensors"))
        state = json.loads(Path("output/checkpoint-2/trainer_state.json").read_text())
        assert state["stateful_callbacks"]["surefoot"]["counts"]["skips"] == 1

    @pytest.mark.parametrize("part", ["weight", "buffer", "optimizer"])
    def test_damage_between_steps_is_not_saved(self, part):
        class Damage(TrainerCallback):
            def on_epoch_end(self, *args, model, optimizer, **kwargs):
                bias = model.net.head.bias
                tensors = {"weight": bias, "buffer": model.net.level, "optimizer": optimizer.state[bias]["exp_avg"]}
                tensors[part].data.fill_(math.nan)

        with pytest.raises(TrainingDiverged, match="Nothing was saved"):
            HuggingFaceRun(guard={}).train(make_batches(2), [Damage()], save_strategy="epoch")
        assert not list(Path().glob("output/*"))

    def test_after_damage_save_model_refuses(self):
        run = HuggingFaceRun(guard={}, make_optimizer=failing_at(1))
        with pytest.raises(TrainingDiverged, match="The state is damaged"):
            run.train(make_batches(3))
        with pytest.raises(TrainingDiverged, match="Nothing was saved"):
            run.trainer.save_model("late")
        assert not Path("late").exists()


def sentences(count, unlabelled=()):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(32, (count, 6), generator=generator)
    return [
        {"input_ids": row, "labels": torch.full_like(row, -100) if index in unlabelled else row}
        for index, row in enumerate(tokens)
    ]


def mean_of_sentence_means(output, labels, num_items_in_batch=None):
    mask = labels[:, 1:] >= 0
    losses = F.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:] * mask, reduction="none") * mask
    return (losses.sum(1) / mask.sum(1)).mean()


def train_gpt2(data, callback=None, compute_loss_func=None, **settings):
    """Leave the optimizer, the schedule and the clipping to the Trainer."""
    forget_accelerate()
    seed_everything()
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    arguments = training_arguments(per_device_train_batch_size=4, lr_scheduler_type="inverse_sqrt", **settings)
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, compute_loss_func=compute_loss_func)
    if callback:
        trainer.add_callback(callback)
    in_order(trainer).train()
    return state_of(trainer.model, trainer.optimizer, trainer.lr_scheduler)


@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True}, {"bf16": True}], ids=str)
def test_a_loss_outside_a_language_model_is_traced_to_its_sentence(settings):
    data, callback = sentences(16, unlabelled=[9]), GuardCallback(on_fault="skip", directory=None)
    settings = settings | {"compute_loss_func": mean_of_sentence_means, "warmup_steps": 2}
    assert train_gpt2(data, callback, **settings) == train_gpt2(data[:8] + data[12:], **settings)
    (incident,) = callback.incidents
    assert (incident.step, incident.diagnosis.samples, incident.diagnosis.filename) == (2, [1], __file__)


@pytest.mark.parametrize("settings", [{}, {"label_smoothing_factor": 0.1}], ids=str)
def test_a_batch_without_labels_changes_nothing_under_the_models_own_loss(settings):
    data, callback = sentences(12, unlabelled=range(4, 8)), GuardCallback(on_fault="skip", directory=None)
    assert train_gpt2(data, callback, **settings) == train_gpt2(data, **settings)
    assert [(i.step, i.action, i.diagnosis.phase) for i in callback.incidents] == [(1, "warn", "forward")]


def test_a_short_last_window_is_skipped_and_the_next_epoch_goes_on():
    batches = make_batches(5, {3: "input"})
    expected = HuggingFaceRun(accumulate=3).train(batches[:3], num_train_epochs=2).state()
    assert HuggingFaceRun(guard={}, accumulate=3).train(batches, num_train_epochs=2).state() == expected


def test_after_training_nothing_is_hooked_and_a_second_run_starts_afresh():
    run = HuggingFaceRun(guard={}).train(make_batches(3, {1: "input"}))
    assert not run.optimizer._optimizer_step_pre_hooks
    assert not vars(run.trainer).keys() & {"training_step", "log", "save_model", "_save_checkpoint", "compute_loss"}
    assert len(pickle.loads(pickle.dumps(run.guarded)).incidents) == 1
    run.trainer.train()
    assert [incident.step for incident in run.incidents] == [1]


def test_an_exception_in_the_model_unhooks_the_guard():
    run, batches = HuggingFaceRun(guard={}), make_batches(3)
    batches[1]["y"][0] = 7
    with pytest.raises(IndexError):
        run.train(batches)
    assert run.guarded.guard is None
    assert not run.optimizer._optimizer_step_pre_hooks


def test_a_compiled_model_is_skipped_exactly_and_diagnosed():
    settings = {"make_model": Repeatable}
    compiling, batches = {"torch_compile_backend": "eager"}, make_batches(4, {1: "input"})
    expected = HuggingFaceRun(**settings).train(without(batches, [1]), **compiling).state()
    run = HuggingFaceRun(guard={}, **settings).train(batches, **compiling)
    assert hasattr(run.trainer.model_wrapped, "_orig_mod")
    assert run.state() == expected
    assert run.incidents[0].diagnosis.samples == [2]
