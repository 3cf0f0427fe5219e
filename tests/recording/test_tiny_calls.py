"""A loop of many tiny torch calls is soon left unrecorded, until there is something to explain."""

import math

import pytest
import torch
from torch import nn
from torch.distributions import Categorical

from surefoot import Guard, TrainingDiverged, all_finite
from tests.guard.test_cost import calls_per_step

TURNS = 8


@pytest.fixture(autouse=True)
def rest_soon(monkeypatch):
    monkeypatch.setattr("surefoot._recording.tiny_calls._CALLS_BEFORE_RESTING", 300)


class ActorCritic:
    def __init__(self, shape=(4,)):
        torch.manual_seed(0)
        self.model, self._shape = nn.Linear(4, 3), shape
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def guarded(self, on_fault="skip"):
        return Guard(self.model, self.optimizer, on_fault=on_fault, replays=1, directory=None)

    def episode(self, reward=1.0, scale=1.0):
        losses = []
        for _ in range(TURNS):
            output = self.model(torch.randn(self._shape) * scale)
            policy, value = Categorical(output[..., :2].softmax(-1)), output[..., 2]
            advantage = torch.tensor(reward).sqrt() - value
            losses.append(advantage.square() - policy.log_prob(policy.sample()) * advantage.detach())
        self.optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        self.optimizer.step()

    def train(self, episodes=4):
        for _ in range(episodes):
            self.episode()
        return self.model.weight.tolist()


def test_it_costs_a_few_calls_for_each_turn_and_learns_the_same():
    with (run := ActorCritic()).guarded():
        assert calls_per_step(run.episode, warm_up=30, steps=2) <= 200 + 50 * TURNS
    assert run.model.weight.tolist() == ActorCritic().train(32)


@pytest.mark.parametrize("first", [{"reward": -1.0}, {"scale": math.nan}], ids=["loss", "distribution"])
def test_the_first_fault_is_skipped_and_the_next_is_explained(first):
    with (run := ActorCritic()).guarded() as guard:
        run.train()
        run.episode(**first)
        assert guard.incidents[-1].root_cause is None
        run.train(2)
        run.episode(reward=-1.0)
    assert (guard.counts["skips"], guard.incidents[-1].diagnosis.op, all_finite(run.model)) == (2, "sqrt", True)


def test_a_fault_that_stops_the_run_is_explained():
    with (run := ActorCritic()).guarded("stop") as guard:
        run.train()
        with pytest.raises(TrainingDiverged):
            run.episode(reward=-1.0)
    assert guard.incidents[-1].diagnosis.op == "sqrt"


def test_as_many_calls_on_batches_stay_recorded():
    with (run := ActorCritic(shape=(256, 4))).guarded() as guard:
        run.train()
        run.episode(reward=-1.0)
    assert guard.incidents[-1].diagnosis.op == "sqrt"
