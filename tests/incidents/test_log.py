"""Repeats are counted in full, and logged less and less."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from surefoot import RootCause
from surefoot._data import merge_rows
from surefoot._distributed.ranks import Ranks
from surefoot._incidents.log import IncidentLog
from tests.incidents.builders import on_row


def new_log(**options):
    defaults = {"directory": "incidents", "max_incidents": 50, "max_incident_bytes": 2**30, "save_batch": True}
    return IncidentLog(SimpleNamespace(**defaults | options), Ranks(None, torch.device("cpu")))


def test_a_long_stretch_of_one_fault_does_not_flood_the_log(caplog):
    log = new_log(directory=None)
    for step in range(300):
        log.record(on_row(4711, step))
    assert len(caplog.messages) == 10 + len([20, 50, 100, 200])
    assert "div computed 0 / 0, for dataset row 4711 (sample 3 of this batch).\n" in caplog.messages[0]
    assert caplog.messages[6].endswith("The same fault as at step 0, 7 times so far: dataset row 4711, 7 times.")
    assert "That row has now failed 300 times." in str(log.incidents[-1])
    assert log.bad_samples.counts == {4711: 300}


def test_a_corrupt_shard_does_not_flood_it_either_and_news_is_never_held_back(caplog):
    log = new_log(directory=None)
    for step in range(30):
        log.record(on_row(step, step))
    assert len(caplog.messages) == 11
    assert caplog.messages[-1].endswith("row 4, once; and 15 more rows.")
    cause = RootCause(kind="bad_data", evidence="the shard is corrupt.", fix="Remove it.")
    news = [on_row(0, 30, "elsewhere"), replace(on_row(0, 31), root_cause=cause), replace(on_row(0, 32), action="stop")]
    for each in news:
        log.record(each)
    assert caplog.messages[11:] == list(map(str, news))
    assert caplog.records[-1].levelno == logging.ERROR


def test_counts_survive_a_checkpoint_and_warnings_add_to_none():
    first, resumed = new_log(directory=None), new_log(directory=None)
    first.record(on_row(5))
    first.record(replace(on_row(9), kind="warning", action="warn"))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    resumed.record(on_row(5))
    assert resumed.bad_samples.counts == {5: 2}
    none = dict.fromkeys(("steps", "rollbacks", "divergences", "spikes", "dropped_samples"), 0)
    assert resumed.counts == none | {"faults": 2, "skips": 2}


def test_rows_of_other_ranks_are_counted_once_and_told_apart():
    fault, log = on_row(5), new_log(directory=None)
    fault.diagnosis = merge_rows(fault.diagnosis, [on_row(2).diagnosis, on_row(5).diagnosis])
    log.record(fault)
    assert log.bad_samples.counts == {2: 1, 5: 1}
    assert (
        "for dataset row 5 (sample 3 of this batch).\n  Another batch of this step failed too, on dataset row 2."
        in str(fault)
    )


@pytest.mark.parametrize("save_batch", [True, False])
def test_private_data_keeps_its_index_on_disk_and_nothing_else(save_batch):
    new_log(save_batch=save_batch).record(
        replace(on_row(5), root_cause=RootCause(kind="bad_data", evidence="It has 9999.5.", fix=""))
    )
    stored = "".join(path.read_text() for path in Path("incidents").rglob("*.json*"))
    assert '"dataset_indices": [5]' in stored
    assert ("5.png" in stored) == ("9999.5" in stored) == save_batch
