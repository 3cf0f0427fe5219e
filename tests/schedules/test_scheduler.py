import math

import pytest
import torch
from torch import nn

from surefoot import Guard, TrainingDiverged
from surefoot.schedules import ByName, Cosine, Fixed, Linear, Scheduler, WarmUp

SCHEDULE = WarmUp(Cosine(0.1, final=0.01, steps=6), steps=2, begin=0.02)


def two_groups(kind=torch.optim.SGD, **options):
    model = nn.Linear(2, 1)
    return kind([{"params": [model.weight], "name": "weights"}, {"params": [model.bias]}], **options)


def follow(scheduler, steps, option="lr"):
    seen = []
    for _ in range(steps):
        seen.append([group[option] for group in scheduler.optimizer.param_groups])
        scheduler.optimizer.step()
        scheduler.step()
    return seen


def test_update_n_uses_value_n():
    scheduler = Scheduler(two_groups(lr=5.0), SCHEDULE)
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    assert follow(scheduler, 10) == [[SCHEDULE(n)] * 2 for n in range(10)]
    assert scheduler.get_last_lr() == [0.01, 0.01]


def test_a_list_gives_each_group_its_own_and_none_leaves_one_alone():
    assert follow(Scheduler(two_groups(lr=5.0), [Linear(1, slope=1), None]), 2) == [[1, 5], [2, 5]]


def test_groups_and_parameters_are_found_by_name():
    assert follow(Scheduler(two_groups(), ByName({"weights": 1}, default=2)), 1) == [[1, 2]]
    optimizer = torch.optim.SGD([{"params": [pair]} for pair in nn.Linear(2, 1).named_parameters()])
    assert follow(Scheduler(optimizer, ByName({"bias": 1}, default=2)), 1) == [[2, 1]]


def test_momentum_and_weight_decay_follow_schedules():
    rising = Linear(0.5, slope=0.25)
    assert follow(Scheduler(two_groups(), momentum=rising), 2, "momentum") == [[0.5] * 2, [0.75] * 2]
    assert follow(Scheduler(two_groups(), weight_decay=rising), 2, "weight_decay")[1] == [0.75] * 2
    assert follow(Scheduler(two_groups(torch.optim.Adam), momentum=rising), 2, "betas")[1][0] == (0.75, 0.999)


def test_a_tensor_learning_rate_stays_the_same_tensor():
    lr = torch.tensor(1.0)
    optimizer = torch.optim.Adam(nn.Linear(2, 1).parameters(), lr=lr)
    follow(Scheduler(optimizer, Linear(1, slope=1)), 2)
    assert optimizer.param_groups[0]["lr"] is lr
    assert lr == 3


def test_it_resumes_from_a_weights_only_checkpoint_even_with_a_lambda():
    first, second = (Scheduler(two_groups(), WarmUp(lambda n: 1 / (n + 1), steps=2)) for _ in range(2))
    follow(first, 3)
    torch.save(first.state_dict(), "scheduler.pt")
    second.load_state_dict(torch.load("scheduler.pt", weights_only=True))
    assert second.get_last_lr() == first.get_last_lr() == [0.5, 0.5]
    assert follow(second, 4) == follow(first, 4)


def test_a_non_finite_value_never_reaches_the_optimizer():
    scheduler = Scheduler(two_groups(), [Linear(1, slope=1), lambda n: math.inf if n else 1])
    with pytest.raises(TrainingDiverged):
        follow(scheduler, 1)
    assert [group["lr"] for group in scheduler.optimizer.param_groups] == [1, 1]


@pytest.mark.parametrize(
    ("plans", "cause"),
    [
        ({}, "needs a schedule"),
        ({"lr": [Fixed(1)]}, "1 schedules for 2 parameter groups"),
        ({"momentun": Fixed(1)}, "no numeric option 'momentun'. It has: lr, momentum"),
        ({"lr": Fixed(-1)}, "cannot be negative"),
        ({"lr": ByName({"wieghts": 1}, default=2)}, "is named 'wieghts'"),
    ],
)
def test_senseless_plans_are_refused(plans, cause):
    with pytest.raises(ValueError, match=cause):
        Scheduler(two_groups(), **plans)


def test_parameters_of_one_group_cannot_differ():
    with pytest.raises(ValueError, match="weight, bias share a parameter group"):
        Scheduler(torch.optim.SGD(nn.Linear(2, 1).named_parameters()), ByName({"bias": 1}, default=2))


def test_a_step_that_the_guard_skips_does_not_advance_it():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = Scheduler(optimizer, SCHEDULE, momentum=Linear(0.1, slope=0.1))
    with Guard(model, optimizer, on_fault="skip", scheduler=scheduler) as guard:
        for x in guard.watch(torch.tensor([[1.0], [math.nan], [2.0]])):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            scheduler.step()
    assert optimizer.param_groups[0]["lr"] == SCHEDULE(2)
    assert optimizer.param_groups[0]["momentum"] == pytest.approx(0.3)


def recording_optimizer(model, rates):
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(lambda opt, *_: rates.append(opt.param_groups[0]["lr"]))
    return optimizer


@pytest.mark.filterwarnings("ignore")
def test_lightning_steps_it_and_resumes_it():
    lightning = pytest.importorskip("lightning")
    rates = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            optimizer = recording_optimizer(self, rates)
            return [optimizer], [{"scheduler": Scheduler(optimizer, SCHEDULE), "interval": "step"}]

    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "accelerator": "cpu",
    }
    data = torch.utils.data.DataLoader(torch.ones(3, 1))
    first = lightning.Trainer(max_epochs=1, **quiet)
    first.fit(Module(), data)
    first.save_checkpoint("first.ckpt")
    lightning.Trainer(max_epochs=2, **quiet).fit(Module(), data, ckpt_path="first.ckpt", weights_only=True)
    assert rates == [SCHEDULE(n) for n in range(6)]


def test_the_hugging_face_trainer_steps_it_and_resumes_it():
    transformers = pytest.importorskip("transformers")

    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    def train(checkpoint):
        model, rates = Model(1, 1), []
        optimizer = recording_optimizer(model, rates)
        arguments = transformers.TrainingArguments("out", max_steps=6, save_steps=3, use_cpu=True, disable_tqdm=True)
        optimizers = (optimizer, Scheduler(optimizer, SCHEDULE))
        data = [{"x": torch.ones(1)}] * 64
        transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers).train(checkpoint)
        return rates

    assert train(None) == [SCHEDULE(n) for n in range(6)]
    assert train("out/checkpoint-3") == [SCHEDULE(n) for n in range(3, 6)]
