"""Finds the models that optimizers train. A parameter does not know its module, so this may walk the heap."""

from collections.abc import Iterable, Sequence

from torch import nn
from torch.optim import Optimizer

from surefoot._compat.deepspeed import is_engine
from surefoot._compat.heap import instances_of
from surefoot._failures import ignoring_failures
from surefoot._state.modules import modules_by_name, parameters_in
from surefoot._state.optimizer import updated_parameters

_CONTAINERS = (nn.ModuleDict, nn.ModuleList)


def parameter_ids(module: nn.Module) -> set[int]:
    """A DeepSpeed engine's optimizer holds none of its parameters, so for an engine that optimizer's id is added."""
    with ignoring_failures():  # a module on the heap may be half built
        return {*map(id, parameters_in(module)), *([id(module.basic_optimizer)] if is_engine(module) else [])}
    return set()


def trains(optimizer: Optimizer, ids: set[int]) -> bool:
    return not ids.isdisjoint(map(id, [optimizer, *updated_parameters([optimizer])]))


def find_models(optimizers: Sequence[Optimizer], called: nn.Module | None) -> list[nn.Module]:
    if called is not None and is_engine(called):
        return [called]
    return holders_of([id(each) for each in updated_parameters(optimizers) if isinstance(each, nn.Parameter)], called)


def holders_of(order: list[int], called: nn.Module | None) -> list[nn.Module]:
    """Return the fewest modules that hold the parameters with these ids, in the order of those parameters.

    Among equals, the module that the loop calls comes first. Then the outermost does, since it has all the buffers
    and the DDP wrapper.
    """
    wanted = set(order)
    if not wanted:
        return []
    if called is not None and wanted <= parameter_ids(called):
        return [called]
    holders = [(module, held) for module in instances_of(nn.Module) if (held := parameter_ids(module) & wanted)]
    # A mere list of models, as an earlier guard has made, would bring in those of other runs.
    holders = [pair for pair in holders if type(pair[0]) not in _CONTAINERS or parameter_ids(pair[0]) <= wanted]
    holders.sort(key=lambda pair: (len(pair[1]), pair[0] is called, len(list(pair[0].modules()))), reverse=True)
    chosen = []
    for module, held in holders:
        if not wanted.isdisjoint(held):
            chosen.append((next(place for place, key in enumerate(order) if key in held and key in wanted), module))
            wanted -= held
    return [module for _, module in sorted(chosen, key=lambda pair: pair[0])]


def class_name(model: nn.Module) -> str:
    """Return the name of the class that the user wrote, inside any wrappers."""
    return type(modules_by_name(model)[""]).__name__.removeprefix("FSDP")


def by_name(models: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Name several models for their classes, as incidents will."""
    named: dict[str, nn.Module] = {}
    for model in models:
        name = class_name(model)
        named[f"{name}_{len(named)}" if name in named else name] = model
    return named
