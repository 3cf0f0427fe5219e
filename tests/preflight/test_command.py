"""The command on whole scripts: where it stops them, what it prints and saves, and what it leaves behind."""

import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

import surefoot
from surefoot._cli import main
from tests.preflight.launching import command, is_alive, preflight, write

MODEL = """
import atexit, itertools, os, signal, sys, time, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
y = torch.randint(3, (320,))
x = torch.randn(320, 6, 4) + y[:, None, None]

class Model(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 8, batch_first=batch_first), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])
"""
EXPERIMENTS = ("samples are independent", "train and eval modes agree", "gradients are right", "training data")


def assert_checked(answer, updates):
    assert answer.exit_code == 0, answer.stdout + answer.stderr
    assert answer.data["updates"] == updates
    assert {answer.statuses[title] for title in EXPERIMENTS} == {"passed"}, answer.stdout


def test_a_healthy_script_is_ended_with_its_workers_and_saves_nothing():
    write("out/last.pt")
    source = """
import numpy, safetensors.torch, torch.distributed.checkpoint as dcp

model = Model()
optimizer = torch.optim.Adam(model.parameters())

def save(*_):
    torch.save(model.state_dict(), "out/last.pt")

def save_and_load():
    save()
    os.makedirs("out/new")
    state = torch.load("out/last.pt", mmap=True)
    safetensors.torch.save_file(state, "out/new/model.safetensors")
    model.load_state_dict(safetensors.torch.load_file("out/new/model.safetensors"))
    dcp.save(state, checkpoint_id="out/sharded")
    dcp.load(state, checkpoint_id="out/sharded")
    numpy.save("out/bias.npy", state["head.bias"])
    assert numpy.load("out/bias.npy", mmap_mode="r").shape == (3,)
    torch.jit.script(model.head).save("out/last.pt")
    torch.jit.load("out/last.pt")

atexit.register(save)
signal.signal(signal.SIGTERM, save)
announce = lambda _: print("worker", os.getpid(), flush=True)
loader = DataLoader(TensorDataset(x, y), 16, num_workers=1, worker_init_fn=announce)
try:
    for step, (inputs, labels) in enumerate(itertools.cycle(loader)):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        print("finished", step, sys.argv[1:])
        if step == 3:
            save_and_load()
finally:
    save()
"""
    answer = preflight(MODEL + source, "--json", "--updates", "12", program=("-m", "train", "--json", "mine"))
    assert_checked(answer, 12)
    assert re.findall(r"finished (.*)", answer.stderr)[-1] == "10 ['--json', 'mine']"
    assert not is_alive(re.search(r"worker (\d+)", answer.stderr)[1])
    assert not Path("incidents").exists()


def test_a_script_that_crashes_gets_its_causes_in_a_table_and_in_incidents(capsys):
    source = """
def main():
    x[300], y[40] = torch.nan, 3
    model = Model(batch_first=False)
    optimizer = torch.optim.Adam(model.parameters())
    for inputs, labels in DataLoader(TensorDataset(x, y), 16):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

main()
"""
    answer = preflight(MODEL + source)
    assert answer.exit_code == 1
    assert re.search(r"samples are independent +failed", answer.stdout)
    assert re.search(r"script runs +could not run +After 2 steps .* IndexError", answer.stdout)
    assert "self.rnn(x)" in answer.stdout
    leakage, data = surefoot.load_incidents("incidents")
    assert [(each.kind, each.root_cause.kind) for each in (data, leakage)] == [
        ("warning", "bad_data"),
        ("warning", "leakage"),
    ]
    assert data.diagnosis.dataset_indices == [40, 300]
    assert main(["show", "incidents"]) == main(["report", "incidents", "-o", "report.html"]) == 0
    assert "batch_first=True" in capsys.readouterr().out
    assert "Row 300" in Path("report.html").read_text()


def test_a_script_that_never_steps_is_ended_and_the_time_counts_from_its_first_pass():
    source = """
model = Model(batch_first=False)
optimizer = torch.optim.Adam(model.parameters())
time.sleep(3)
while True:
    optimizer.zero_grad()
    F.cross_entropy(model(x[:16]), y[:16]).backward()
"""
    options = "--json", "--seconds", "0.5", "--ignore", "leakage", "--directory", "cache/found"
    answer = preflight(MODEL + source, *options)
    assert (answer.exit_code, answer.data["updates"]) == (1, 0)
    assert (answer.statuses["samples are independent"], answer.statuses["gradients are right"]) == ("note", "passed")
    assert [each.root_cause.kind for each in surefoot.load_incidents("cache/found")] == ["not_updated"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [("import missing", "ModuleNotFoundError at train.py:1"), ("exit(7)", "exited with 7"), ("", "No backward pass")],
)
def test_a_script_that_does_not_train_could_not_be_checked(source, reason):
    answer = preflight(source, "--json")
    assert (answer.exit_code, answer.statuses) == (2, {"script runs": "could not run"})
    assert reason in answer.data["checks"][0]["detail"]


@pytest.mark.parametrize(
    "arguments", [["--updates", "0", "a.py"], ["--seconds", "nan", "a.py"], ["--ignore", "x", "a.py"]]
)
def test_bad_options_are_refused(arguments):
    write("a.py", "")
    with pytest.raises(SystemExit, match="2"):
        main(["preflight", *arguments])


def test_ending_the_command_ends_the_script_and_a_child_in_its_own_session():
    child = "import os, time; print(os.getpid(), os.getppid(), flush=True); time.sleep(100)"
    write(
        "train.py", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], start_new_session=True)"
    )
    with subprocess.Popen(**command("train.py")) as process:
        pids = process.stdout.readline().split()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 2
    time.sleep(0.2)
    assert [is_alive(pid) for pid in pids] == [False, False]


def test_lightning_keeps_its_checkpoints_and_logs():
    write("out/last.ckpt")
    source = """
import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        self.log("loss", loss := F.cross_entropy(self.model(batch[0]), batch[1]))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

saver = ModelCheckpoint("out", save_last=True, every_n_train_steps=2, enable_version_counter=False)
trainer = L.Trainer(max_steps=6, callbacks=[saver], logger=CSVLogger("logs"), accelerator="cpu", log_every_n_steps=1)
trainer.fit(Module(), DataLoader(TensorDataset(x, y), 16))
Module.load_from_checkpoint("out/last.ckpt")
"""
    assert_checked(preflight(MODEL + source, "--json"), 6)


def test_the_hugging_face_trainer_keeps_its_checkpoints_and_its_dataset_cache_works():
    write("out/checkpoint-1/model.safetensors")
    source = """
import datasets, transformers

def rows():
    yield from ({"input_ids": row, "labels": row} for row in torch.randint(30, (64, 8)).tolist())

os.makedirs("cache", exist_ok=True)
data = datasets.Dataset.from_generator(rows, cache_dir="cache/data").map(dict)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2))
model.save_pretrained("out/start")
arguments = transformers.TrainingArguments(
    "out", max_steps=100, save_steps=2, save_total_limit=1, gradient_accumulation_steps=2, use_cpu=True,
    report_to="tensorboard",
)
transformers.Trainer(type(model).from_pretrained("out/start"), arguments, train_dataset=data).train()
"""
    answer = preflight(MODEL + source, "--json", "--updates", "7")
    assert_checked(answer, 7)
    assert answer.statuses["later tokens are hidden"] == "passed"
    assert list(Path("cache/data").rglob("*.arrow"))


RANK = """
import torch.distributed as dist

def train(rank, address, batch_first):
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(Model(batch_first))
    optimizer = torch.optim.Adam(model.parameters())
    data = TensorDataset(x, y)
    for inputs, labels in itertools.cycle(DataLoader(data, 16, sampler=torch.utils.data.DistributedSampler(data))):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        if rank == 0:
            torch.save(model.state_dict(), "last.pt")
        dist.barrier()
        model.load_state_dict(torch.load("last.pt"))
        dist.barrier()
"""


def test_under_torchrun_the_first_rank_answers():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    source = MODEL + RANK + "train(int(os.environ['RANK']), 'env://', batch_first=False)"
    answer = preflight(source, "--json", "--updates", "5", launcher=launcher)
    assert (answer.exit_code, answer.data["updates"]) == (1, 5)
    assert [each.root_cause.kind for each in surefoot.load_incidents("incidents")] == ["leakage"]


def test_spawned_ranks_are_checked():
    source = """
if __name__ == "__main__":
    import tempfile
    torch.multiprocessing.spawn(train, (f"file://{tempfile.mkdtemp()}/store", True), nprocs=2)
"""
    assert_checked(preflight(MODEL + RANK + source, "--json", "--updates", "5"), 5)


def test_the_live_checks_may_replay_code_that_has_side_effects():
    source = """
model, calls = nn.Sequential(nn.Flatten(), nn.LazyLinear(32), nn.ReLU(), nn.Linear(32, 3)), []
model(x[:1])
model.register_forward_hook(lambda *_: calls.append(1))
optimizer = torch.optim.Adam(model.parameters(), lr=100)
while True:
    optimizer.zero_grad()
    F.cross_entropy(model(x[:16]), y[:16]).backward()
    optimizer.step()
"""
    assert preflight(MODEL + source, "--updates", "30").exit_code == 1
    cause = surefoot.load_incidents("incidents")[0].root_cause
    assert cause.kind == "learning_rate"
    assert "Earlier batches now fail too" in cause.evidence
