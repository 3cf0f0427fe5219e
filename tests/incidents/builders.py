"""Small incidents and scenes to save."""

import math
from dataclasses import replace

import torch
from torch import nn

from surefoot._incidents import Incident, StepCapture
from surefoot._records import Diagnosis, Hop, Location, Row, StepMetrics, TensorSummary
from surefoot._state.rng import RNGState


def incident(step=0, kind="fault", action=None, **fields):
    action = action or {"fault": "skip", "divergence": "warn", "spike": "record"}[kind]
    return Incident(step=step, kind=kind, action=action, **{"message": f"Step {step} went wrong.", **fields})


def scene(batch=None, model=None, optimizers=()):
    batch = torch.ones(4, 3) if batch is None else batch
    model = nn.Linear(3, 2) if model is None else model
    return StepCapture(batch, RNGState.capture(), model, optimizers)


def explained(step=12, text=""):
    """A fault with every field filled in, and `text` added to each string."""
    line = Location(f"train{text}.py", 31, f"Encoder.forward{text}", f"scaled = x / x.std(){text}")
    diagnosis = Diagnosis(
        phase="forward",
        op=f"div{text}",
        module=f"encoder.norm{text}",
        filename=line.filename,
        lineno=line.lineno,
        function=line.function,
        source=line.source,
        context=((30, f"    def forward(self, x):{text}"), (31, f"        {line.source}")),
        library=Location(f"norms{text}.py", 7, f"rescale{text}", f"return a / b{text}"),
        path=f"obs.lidar{text}",
        tensor=f"encoder.weight{text}",
        samples=[3, 17],
        hint=f"div computed 0 / 0.{text}",
        harm=f"the loss is NaN{text}",
        cause="batch",
        reproduced=True,
        spread=(Hop(f"addmm{text}", "forward", f"head{text}", line, 64, 2048),),
        tensors=(
            TensorSummary(f"weight{text}", (2, 3), f"float32{text}", minimum=-0.25, maximum=0.5),
            TensorSummary(f"weight.grad{text}", (2, 3), "float32", nan=5, posinf=1),
            TensorSummary(f"odd{text}", (), "?", error=f"no storage{text}"),
        ),
    )
    history = (
        *(StepMetrics(n, 2 / (n + 1), 1.5, 0.01) for n in range(step)),
        StepMetrics(step, math.nan, math.inf, 0.01),
    )
    message = f"Step {step} skipped: the loss is NaN.{text}"
    return incident(step, message=message, ranks=[0], diagnosis=diagnosis, history=history)


def on_row(index, step=12, text="", base_index=None):
    """The fault of `explained`, traced to a dataset row."""
    fault = explained(step, text)
    row = Row(sample=3, index=index, base_index=base_index, preview=f"file='{index}.png'{text}")
    fault.diagnosis = replace(fault.diagnosis, samples=[3], dataset_indices=[index], rows=(row,))
    return fault


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def files_of(saved):
    return {path.name.partition(".")[0] for path in saved.directory.iterdir()}
