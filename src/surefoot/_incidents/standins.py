"""What a stored batch is rebuilt from, in place of the user's own classes, which are never imported."""

import dataclasses
from collections import namedtuple
from typing import Any

from surefoot._tensors.trees import map_tensors


class _StandIn:
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{type(self).__name__}.{name} was not stored with the incident, which keeps a batch's data but "
            "not its classes. Rebuild the object in loss_fn, or pass replay(..., batch=...)."
        )


class _Container(_StandIn):
    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Move the tensors: the one method that nearly every batch class has."""
        return map_tensors(lambda tensor: tensor.to(*args, **kwargs), self)


class _Mapping(_Container, dict[Any, Any]):
    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else super().__getattr__(name)


class _Object(_Container):
    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


def mapping(name: str, items: dict[Any, Any]) -> Any:
    """Return a dict whose keys are also attributes."""
    return type(name, (_Mapping,), {})(items)


def named_tuple(name: str, fields: dict[str, Any]) -> Any:
    """Return a named tuple."""
    base = namedtuple("Stored", list(fields), rename=True)  # type: ignore[misc]
    return type(name, (base, _Container), {})(*fields.values())


def instance(name: str, fields: dict[str, Any]) -> Any:
    """Return a dataclass whose attributes are also keys."""
    return dataclasses.make_dataclass(name, fields, bases=(_Object,), eq=False)(**fields)


def missing(name: str) -> Any:
    """Return a placeholder for something that could not be stored, which says so when it is used."""
    return type(name, (_StandIn,), {})()
