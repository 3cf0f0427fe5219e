"""Reads the whole state of a run as one tree, checks that a saved tree still fits the run, and puts it back.

Nothing else in this package touches the model or the optimizers. Only a restore under ZeRO communicates between ranks.
"""

import uuid
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from surefoot._detect import Detector
from surefoot._recovery.weight_averages import WeightAverages, load_state
from surefoot._state import optimizer as optimizers
from surefoot._state.buffers import overwrite, restore_buffers
from surefoot._state.checksums import checksums
from surefoot._state.components import TrainingComponents
from surefoot._state.copies import copied_bytes, restored, tensors_of
from surefoot._state.modules import parameters_in
from surefoot._state.rng import RNGState
from surefoot._tensors.layouts import local, plain_parts
from surefoot._tensors.scan import all_tensors_finite, has_nan, nonfinite_among

#: The tree. docs/formats.md lists its keys.
Snapshot = dict[str, Any]

# The RNG state alone takes about this much.
_NEGLIGIBLE_BYTES = 1 << 14


class RunState:
    """The state that a rollback restores."""

    def __init__(self, components: TrainingComponents, detector: Detector) -> None:
        self._components, self._detector = components, detector
        self.averages = WeightAverages(components)
        #: Marks this object's snapshots, the only ones in which an `id` means anything.
        self._author = uuid.uuid4().hex
        #: The ids of the parameters that have ever been trainable, as a GAN's loop freezes each half in turn.
        self._trained: set[int] = set()
        #: The names of frozen parameters that have changed all the same, as a momentum encoder's do.
        self._changing: set[str] = set()
        self._checksums: dict[str, int] = {}
        #: By name, whether a buffer held NaN when it was first seen, so that it may.
        self._began_with_nan: dict[str, bool] = {}
        self.structure()
        self._note_new_buffers()

    def structure(self) -> list[object]:
        """Return a value that changes when older snapshots may no longer fit. Cheap enough for every step."""
        components = self._components
        parameters = [parameter for parameter in components.parameters() if not is_lazy(parameter)]
        self._trained.update(id(parameter) for parameter in parameters if parameter.requires_grad)
        trained = [(id(parameter), parameter.shape) for parameter in parameters if id(parameter) in self._trained]
        return [trained, len(parameters), len(components.optimizers), len(components.extra_state)]

    def has_optimizer_state(self) -> bool:
        return all(map(optimizers.state_tensors, self._components.optimizers))

    def has_lazy_parameters(self) -> bool:
        return any(map(is_lazy, parameters_in(self._components.model)))

    # Reading.

    def read(self) -> tuple[Snapshot, Snapshot]:
        """Return the state, and a smaller one for a tight budget, with no frozen weights and no weight averages.

        The tensors are the live ones, so they must be copied or written at once.
        """
        smaller = self._required()
        self._note_new_buffers()
        frozen = {name: p for name, p in self._parameters().items() if name not in smaller["parameters"]}
        earlier, self._checksums = self._checksums, dict(zip(frozen, checksums(frozen.values()), strict=True))
        self._changing.update(name for name, now in self._checksums.items() if earlier.get(name, now) != now)
        smaller["frozen"] = self._checksums
        smaller["parameters"] |= (state := self._frozen_state())
        frozen = {name: parameter for name, parameter in frozen.items() if name not in state}
        # A target network is frozen, changes rarely, and is no larger than the network that it follows.
        if copied_bytes(frozen) > max(copied_bytes(smaller["parameters"]), _NEGLIGIBLE_BYTES):
            frozen = {name: parameter for name, parameter in frozen.items() if name in self._changing}
        whole = smaller | {"parameters": smaller["parameters"] | frozen, "averages": self.averages.states()}
        return whole, smaller

    def with_state_to_come(self, snapshot: Snapshot | None = None) -> list[Any]:
        """Return a snapshot, by default the smallest, and stand-ins for optimizer state that does not exist yet."""
        return [snapshot or self._required(), *map(optimizers.state_to_come, self._components.optimizers)]

    def _required(self) -> Snapshot:
        components, parameters = self._components, self._parameters()
        names = {id(parameter): name for name, parameter in parameters.items()}
        trained = self._trained | {id(p) for name, p in parameters.items() if name.startswith("optimizer.inner.")}
        return {
            "author": self._author,
            "identities": {name: _identity(parameter) for name, parameter in parameters.items()},
            "parameters": {name: p for name, p in parameters.items() if id(p) in trained},
            "frozen": {},
            "buffers": self._buffers(),
            "buffer_owners": {name: self._owner(name) for name in self._buffers()},
            "optimizers": [optimizers.optimizer_state(optimizer, names) for optimizer in components.optimizers],
            "schedulers": [scheduler.state_dict() for scheduler in components.schedulers],
            "scheduler_ids": list(map(id, components.schedulers)),
            "scaler": components.scaler.state_dict() if components.scaler else {},
            "extra_state": [extra.state_dict() for extra in components.extra_state],
            "averages": {},
            "random": RNGState.capture().to_tensors(),
            "detector": self._detector.state_dict(),
        }

    def _parameters(self) -> dict[str, Tensor]:
        named = self._components.named_parameters()
        known = set(map(id, named.values()))
        inner = [p for p in optimizers.updated_parameters(self._components.optimizers) if id(p) not in known]
        return named | {f"optimizer.inner.{index}": parameter for index, parameter in enumerate(inner)}

    def _buffers(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in self._components.model.named_buffers() if plain_parts(buffer)}

    def _frozen_state(self) -> dict[str, Tensor]:
        """Return the frozen parameters that are kept as buffers are."""
        state = set(map(id, self._components.buffers.parameters())) - self._trained
        return {name: parameter for name, parameter in self._parameters().items() if id(parameter) in state}

    # Checking.

    def _note_new_buffers(self) -> None:
        buffers = self._buffers() | self._frozen_state()
        new = {name: buffer for name, buffer in buffers.items() if name not in self._began_with_nan}
        self._began_with_nan |= dict.fromkeys(new, False) | {n: has_nan(b) for n, b in nonfinite_among(new.items())}

    def is_finite(self, snapshot: Snapshot) -> bool:
        """Return whether a snapshot is free of damage, which can be older than the step that found it."""
        masks = self._components.masks
        exempt = {*snapshot["frozen"], *(name for name, live in self._parameters().items() if masks.covers(live))}
        trained = [parameter for name, parameter in snapshot["parameters"].items() if name not in exempt]
        states = [member["attributes"].get("state") for members in snapshot["optimizers"] for member in members]
        # An infinity in a buffer may be a mask.
        state = {name: p for name, p in snapshot["parameters"].items() if name in self._began_with_nan}
        buffers = [
            buffer for name, buffer in (snapshot["buffers"] | state).items() if not self._began_with_nan.get(name)
        ]
        return all_tensors_finite(trained + tensors_of(states)) and not any(map(has_nan, buffers))

    def mismatch(self, snapshot: Snapshot, *, same_schedulers: bool = False) -> str | None:
        """Say how the run differs from a snapshot, if that prevents restoring it."""
        components = self._components
        if difference := next(chain(self._parameter_differences(snapshot), self._replaced_layers(snapshot)), None):
            return difference
        counted = {"optimizers": components.optimizers}
        if len(snapshot["extra_state"]) > len(components.extra_state):
            counted["extra_state"] = components.extra_state
        for key, live in (counted | {"schedulers": components.schedulers} if same_schedulers else counted).items():
            if len(snapshot[key]) != len(live):
                return f"it has {len(snapshot[key])} {key}, and the guard has {len(live)}"
        names = self._saved_names(snapshot)
        for optimizer, (saved, *_) in zip(components.optimizers, snapshot["optimizers"], strict=True):
            groups = [{names[id(parameter)] for parameter in held} for _, held in optimizers.groups_of(optimizer)]
            for index, group in enumerate(saved["groups"]):
                if index >= len(groups) or not groups[index].issuperset(group["params"]):
                    return f"parameter group {index} of {type(optimizer).__name__} has lost parameters since"
        return None

    def _parameter_differences(self, snapshot: Snapshot) -> Iterator[str]:
        names, saved, frozen = self._saved_names(snapshot), snapshot["parameters"], snapshot["frozen"]
        # The parameters of a replaced layer may live on in the optimizer, and then two have the same saved name.
        for name, count in Counter(names.values()).items():
            if count > 1:
                yield f"{name} has been replaced by a new parameter since"
        live = {names[id(parameter)]: parameter for parameter in self._parameters().values()}
        left_out = [name for name in live if name in frozen and name not in saved]
        for name in sorted((live.keys() | saved.keys() | frozen.keys()).difference(left_out)):
            here = tuple(local(live[name]).shape) if name in live else "absent"
            there = tuple(saved[name].shape) if name in saved else "frozen" if name in frozen else "absent"
            if here != there:
                yield f"{name} is {there} there and {here} here"
            elif self._is_own(snapshot) and name not in frozen and snapshot["identities"][name][0] != id(live[name]):
                yield f"{name} has been replaced by a new parameter since"
        for name, checksum in zip(left_out, checksums(live[name] for name in left_out), strict=True):
            if checksum != frozen[name]:
                yield f"{name} was frozen, so it was not saved, and it has changed since"

    def _replaced_layers(self, snapshot: Snapshot) -> Iterator[str]:
        """A layer may resize its own buffer, which is undone. A new layer must not get the old one's."""
        owners, saved = snapshot.get("buffer_owners", {}) if self._is_own(snapshot) else {}, snapshot["buffers"]
        for name, buffer in self._buffers().items():
            if name in owners and owners[name] != self._owner(name) and saved[name].shape != local(buffer).shape:
                yield f"{name} belongs to a new layer of another shape"

    def _owner(self, buffer_name: str) -> int:
        return id(self._components.model.get_submodule(buffer_name.rpartition(".")[0]))

    def _saved_names(self, snapshot: Snapshot) -> dict[int, str]:
        """Return each live parameter's name in a snapshot, by its `id`. Pruning, for one, renames a parameter."""
        earlier = {tuple(identity): name for name, identity in snapshot["identities"].items() if self._is_own(snapshot)}
        return {id(p): earlier.get(_identity(p), name) for name, p in self._parameters().items()}

    def _is_own(self, snapshot: Snapshot) -> bool:
        return bool(snapshot["author"] == self._author)

    # Putting back.

    def restore(self, snapshot: Snapshot) -> list[str]:
        """Put back a snapshot that fits, in place. Return a sentence for each part that could not be put back."""
        components, names = self._components, self._saved_names(snapshot)
        for parameter in self._parameters().values():
            if (saved := snapshot["parameters"].get(names[id(parameter)])) is not None:
                overwrite(parameter, saved)
        components.parallel.sharding.copy_weights_to_model()
        torch.clear_autocast_cache()
        exceptions = [*self._restore_buffers(snapshot["buffers"]), *self._restore_optimizers(snapshot, names)]
        if components.scaler and snapshot["scaler"]:
            components.scaler.load_state_dict(snapshot["scaler"])
        for extra, state in zip(components.extra_state, snapshot["extra_state"], strict=False):
            exceptions += load_state(extra, state)
        for extra in components.extra_state[len(snapshot["extra_state"]) :]:
            exceptions.append(f"{type(extra).__name__} was NOT restored: the snapshot is from before it was added.")
        exceptions += self.averages.restore(snapshot["averages"], snapshot["step"])
        RNGState.from_tensors(snapshot["random"]).restore()
        self._detector.load_state_dict(snapshot["detector"])
        components.drop_gradients()
        components.buffers.save()
        return exceptions

    def _restore_buffers(self, saved: dict[str, Tensor]) -> list[str]:
        restore_buffers(self._components.model, saved)
        live = self._buffers().items()
        kept = [name for name, buffer in live if name not in saved or local(buffer).shape != saved[name].shape]
        listed = ", ".join(kept[:3]) + f" and {len(kept) - 3} more" * (len(kept) > 3)
        return [f"Buffers that are new or resized since keep their values: {listed}."] if kept else []

    def _restore_optimizers(self, snapshot: Snapshot, names: dict[int, str]) -> list[str]:
        schedulers, live = self._components.schedulers, self._components.optimizers
        groups = [group for optimizer in live for group in optimizer.param_groups]
        before = [settings for optimizer in live for settings in optimizers.group_settings(optimizer)]
        for optimizer, saved in zip(live, snapshot["optimizers"], strict=True):
            mode = optimizer.param_groups[0].get("train_mode")
            optimizers.restore_optimizer_state(optimizer, saved, names)
            if optimizer.param_groups[0].get("train_mode") != mode:  # a schedule-free optimizer's weights depend on it
                getattr(optimizer, "train" if mode else "eval")()

        unchanged = (
            len(schedulers) == len(snapshot["schedulers"])
            and len(groups) == sum(len(members[0]["groups"]) for members in snapshot["optimizers"])
            and (not self._is_own(snapshot) or snapshot["scheduler_ids"] == list(map(id, schedulers)))
        )
        if unchanged:
            optimizers.restore_schedulers(schedulers, snapshot["schedulers"])
        for group, settings in zip(groups, before, strict=True):
            # A loop that lowers the learning rate by hand will not do so a second time.
            lowered = self._is_own(snapshot) and (settings.get("lr") or 0) < (group.get("lr") or 0)
            if "lr" in settings and (not unchanged if schedulers else lowered):
                group["lr"] = restored(settings["lr"], group["lr"], in_place=True)
        return [] if unchanged or not schedulers else ["The learning rate schedule goes on from where it was."]


def from_version_1(stored: Snapshot, components: TrainingComponents) -> Snapshot:
    """Convert a stored snapshot that had every parameter, and optimizer state by the position of its parameter."""
    names = {id(parameter): name for name, parameter in components.named_parameters().items()}
    converted: list[optimizers.OptimizerState] = [[] for _ in stored["optimizers"]]
    for members, optimizer, state, groups in zip(
        converted, components.optimizers, stored["optimizers"], stored["groups"], strict=False
    ):
        keys = [("parameter", names[id(parameter)]) for parameter in optimizers.parameters_of(optimizer)]
        state = {key: state[index] for index, key in enumerate(keys) if index in state}
        members.append({"groups": [group | {"params": []} for group in groups], "attributes": {"state": state}})
    absent = {"author": "", "identities": {}, "frozen": {}, "scheduler_ids": [], "extra_state": [], "averages": {}}
    return stored | absent | {"optimizers": converted}


def _identity(parameter: Tensor) -> tuple[int, ...]:
    """A parametrization that converts a weight keeps the object and gives it other memory, so both are compared."""
    return id(parameter), *(part.data_ptr() for part in plain_parts(parameter) if part.layout is torch.strided)
