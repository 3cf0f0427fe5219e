"""What the guard's callbacks for both frameworks share."""

import logging
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import fields
from multiprocessing.context import get_spawning_popen
from typing import Any

from surefoot._guard import Guard, check_options
from surefoot._incidents import Incident
from surefoot._options import Folder, OnDivergence, OnFault, OnSpike, Options, Urls
from surefoot._records.root_cause import RootCauseKind
from surefoot.integrations._attachment import Attachment

logger = logging.getLogger("surefoot")


class BaseGuardCallback:
    """Spells out the options of `Guard`, because editors and LightningCLI read them from the signature."""

    def __init__(
        self,
        *,
        on_fault: OnFault = "stop",
        on_divergence: OnDivergence = "warn",
        on_spike: OnSpike = "warn",
        drop_samples: bool = False,
        ignore: Collection[RootCauseKind] = (),
        on_incident: Callable[[Incident], object] | None = None,
        notify: Urls | None = None,
        record: bool = True,
        extra_state: Any = (),
        directory: Folder | None = "incidents",
        save_batch: bool = True,
        max_incidents: int = 50,
        max_incident_bytes: int = 2 * 2**30,
        replays: int = 5,
        max_consecutive_skips: int = 10,
        max_skip_share: float = 0.25,
        min_scale: float = 1.0,
        max_rollbacks: int = 5,
        rewarm_steps: int = 50,
        snapshot_every: int = 100,
        snapshot_directory: Folder | None = None,
        max_snapshot_bytes: int = 16 * 2**30,
        **parts: Any,
    ) -> None:
        """`parts` are a `scheduler`, `scaler` or `process_group` to use in place of the trainer's."""
        arguments = locals()
        options = {option.name: arguments[option.name] for option in fields(Options)} | parts
        check_options("GuardCallback", options)
        self._attachment = Attachment(_SecretOptions(options, extra_state=extra_state))

    @property
    def incidents(self) -> list[Incident]:
        """The incidents of the current or latest run, after those in the checkpoint that it resumed from."""
        return self._attachment.incidents

    @property
    def guard(self) -> Guard | None:
        """The guard while training runs, for `observe`, `replaying` and the like; otherwise None."""
        return self._attachment.guard


class _SecretOptions(dict[str, Any]):
    """The `notify` URLs go to a copy and to a spawned process, but into no other pickle: it may be a checkpoint."""

    def __repr__(self) -> str:
        return repr({name: value for name, value in self.items() if name != "notify"})

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SecretOptions":
        return _SecretOptions(deepcopy(dict(self), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        if self["notify"] and get_spawning_popen() is None:
            return _unpickled_without_notify, (self | {"notify": None},)
        return _SecretOptions, (dict(self),)


def _unpickled_without_notify(options: dict[str, Any]) -> _SecretOptions:
    logger.warning(
        "A GuardCallback was pickled without its notify URLs, which are secret. Set SUREFOOT_NOTIFY instead."
    )
    return _SecretOptions(options)
