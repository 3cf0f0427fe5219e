import lightning
import pytest
import pytorch_lightning
import torch
import transformers
from torch.utils.data import DataLoader

import surefoot
from surefoot.integrations import huggingface as for_huggingface
from surefoot.integrations import lightning as for_lightning
from tests.auto.programs import data, mlp, unit, weights_after
from tests.integrations.conftest import _leave_no_settings  # noqa: F401
from tests.integrations.entry_points import QUIET, forget_accelerate


def rows(bad):
    return [{"x": row} for step in range(6) for row in data(step == bad)]


def fit(package, bad=None, callbacks=(), takes_iterator=False):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return self.net(unit(batch["x"])).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    class Iterating(Model):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    model = (Iterating if takes_iterator else Model)()
    trainer = package.Trainer(max_epochs=1, accelerator="cpu", callbacks=list(callbacks), **QUIET)
    trainer.fit(model, DataLoader(rows(bad), batch_size=8))
    assert trainer.callbacks == list(callbacks)
    return [model]


def with_lightning(**options):
    return fit(lightning, **options)


def with_pytorch_lightning(**options):
    return fit(pytorch_lightning, **options)


def with_transformers(bad=None, callbacks=()):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            return {"loss": self.net(unit(x)).square().mean()}

    forget_accelerate()
    arguments = transformers.TrainingArguments(
        "out", num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True
    )
    model = Model()
    transformers.Trainer(model, arguments, train_dataset=rows(bad), callbacks=list(callbacks)).train()
    return [model]


@pytest.mark.parametrize("program", [with_lightning, with_pytorch_lightning, with_transformers])
def test_a_trainer_gets_the_callback(auto, program):
    expected = weights_after(program)
    session = auto()
    assert torch.equal(weights_after(program), expected)
    assert weights_after(program, bad=0).isfinite().all()
    assert "for 12 steps in 2 runs: 1 skipped." in str(session)
    (incident,) = surefoot.load_incidents("incidents")
    assert (incident.diagnosis.op, incident.diagnosis.dataset_indices) == ("div", [3])


@pytest.mark.parametrize(("program", "module"), [(with_lightning, for_lightning), (with_transformers, for_huggingface)])
def test_a_trainer_with_its_own_callback_keeps_that_alone(auto, program, module):
    auto()
    own = module.GuardCallback(on_fault="skip", directory="own")
    program(bad=2, callbacks=[own])
    assert len(own.incidents) == len(surefoot.load_incidents("own")) == 1


def test_where_the_callback_refuses_the_optimizer_is_guarded_directly(auto):
    session = auto()
    assert weights_after(with_lightning, bad=2, takes_iterator=True).isfinite().all()
    assert "1 skipped" in str(session)
