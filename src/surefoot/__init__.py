"""Keeps PyTorch training runs from being lost to numerical failure."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from surefoot._extras import load as _load

if _TYPE_CHECKING:
    from surefoot import callbacks, schedules
    from surefoot._auto import auto
    from surefoot._diagnosis import diagnose
    from surefoot._errors import GradientCheckError, IncidentError, NonFiniteError, TrainingDiverged
    from surefoot._gradients import GradientReport, check_gradients
    from surefoot._guard import Guard
    from surefoot._incidents import Incident, load_incidents
    from surefoot._records import Diagnosis, RootCause
    from surefoot._tensors.finite import all_finite, enforce_finite
    from surefoot._trainer import Trainer

__all__ = [
    "Diagnosis",
    "GradientCheckError",
    "GradientReport",
    "Guard",
    "Incident",
    "IncidentError",
    "NonFiniteError",
    "RootCause",
    "Trainer",
    "TrainingDiverged",
    "all_finite",
    "auto",
    "callbacks",
    "check_gradients",
    "diagnose",
    "enforce_finite",
    "load_incidents",
    "schedules",
]

# Names load on first use, so that `surefoot check` never waits for torch.
_HOMES = {
    "Diagnosis": "_records",
    "GradientCheckError": "_errors",
    "GradientReport": "_gradients",
    "Guard": "_guard",
    "Incident": "_incidents",
    "IncidentError": "_errors",
    "NonFiniteError": "_errors",
    "RootCause": "_records",
    "Trainer": "_trainer",
    "TrainingDiverged": "_errors",
    "all_finite": "_tensors.finite",
    "auto": "_auto",
    "check_gradients": "_gradients",
    "diagnose": "_diagnosis",
    "enforce_finite": "_tensors.finite",
    "load_incidents": "_incidents",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("callbacks", "integrations", "schedules"):
            return _load(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(_load(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "integrations"]
