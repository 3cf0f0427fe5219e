import os
import random
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from surefoot import Diagnosis, load_incidents
from surefoot._incidents import IncidentStore
from tests.incidents.builders import explained, files_of, incident, scene, size_of


def steps_on_disk():
    return [saved.step for saved in load_incidents("incidents")]


def test_the_folder_is_made_by_the_first_save_where_the_run_began(tmp_path, monkeypatch):
    store, saved = IncidentStore("runs/incidents"), incident(412)
    assert os.listdir() == []
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    store.save(saved, scene())
    assert saved.directory == tmp_path / "runs/incidents/step-000412"
    assert files_of(saved) == {"incident", "setup", "batch", "weights"}
    assert len({path.stat().st_mode for path in saved.directory.iterdir()}) == 1


def test_the_weights_file_is_an_ordinary_state_dict():
    model, saved = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), incident()
    IncidentStore("incidents").save(saved, scene(model=model))
    torch.testing.assert_close(load_file(saved.directory / "weights.safetensors"), dict(model.state_dict()))


def test_saving_draws_no_random_number():
    step = scene()
    IncidentStore("incidents").save(incident(), step)
    assert random.getstate() == step.rng_state.python
    assert torch.equal(torch.get_rng_state(), step.rng_state.cpu)


@pytest.mark.parametrize(("phase", "kept"), [("optimizer", True), (None, True), ("forward", False)])
def test_optimizer_state_is_kept_only_where_it_could_matter(phase, kept):
    model, saved = nn.Linear(3, 2), incident(diagnosis=Diagnosis(phase=phase))
    IncidentStore("incidents").save(saved, scene(model=model, optimizers=[torch.optim.Adam(model.parameters())]))
    assert ("optimizers" in files_of(saved)) == kept


def test_runs_and_ranks_that_save_the_same_step_at_once_all_keep_it():
    def save(run):
        IncidentStore("incidents", rank=run % 2).save(incident(7, message=str(run)))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save, range(24)))
    assert sorted(int(saved.message) for saved in load_incidents("incidents")) == list(range(24))
    assert {"step-000007", "step-000007-2", "step-000007-rank1"} <= set(os.listdir("incidents"))


def test_the_first_and_the_newest_faults_are_kept():
    store, faults = IncidentStore("incidents", max_incidents=4), [incident(step) for step in range(10)]
    for fault in faults:
        store.save(fault)
    assert steps_on_disk() == [fault.step for fault in faults if fault.directory] == [0, 1, 8, 9]


def test_spikes_give_way_to_faults_and_faults_to_the_stop():
    store = IncidentStore("incidents", max_incidents=2)
    for step, kind in enumerate(["spike", "fault", "spike", "fault", "spike"]):
        store.save(incident(step, kind))
    assert steps_on_disk() == [1, 3]
    store.save(incident(5, action="stop"))
    assert steps_on_disk() == [1, 5]


def test_a_rollback_is_not_lost_among_many_skips():
    store = IncidentStore("incidents", max_incidents=3)
    for step in range(10):
        store.save(incident(step, action="rollback" if step == 4 else "skip"))
    assert steps_on_disk() == [0, 4, 9]


def test_making_room_spares_other_runs_and_other_files():
    IncidentStore("incidents").save(incident(1, message="another run"))
    Path("incidents/step-000002").mkdir()
    Path("incidents/step-000002/checkpoint.pt").touch()
    Path("incidents/notes.txt").write_text("mine")
    store = IncidentStore("incidents", max_incidents=1)
    for step in range(1, 5):
        store.save(incident(step, action="stop"))
    assert sorted(os.listdir("incidents")) == [".gitignore", "notes.txt", "step-000001", "step-000002", "step-000004"]
    assert load_incidents("incidents")[0].message == "another run"


def test_a_folder_that_was_deleted_and_taken_by_another_run_is_not_ours_to_delete():
    store = IncidentStore("incidents", max_incidents=1)
    store.save(incident(1))
    shutil.rmtree("incidents")
    IncidentStore("incidents").save(incident(1, message="another run"))
    store.save(incident(2, action="stop"))
    assert steps_on_disk() == [1, 2]


def test_weights_past_the_limit_are_left_out_and_the_batch_is_not():
    saved = incident()
    IncidentStore("incidents", max_bytes=100_000).save(saved, scene(model=nn.Linear(200, 200)))
    assert files_of(saved) == {"incident", "setup", "batch"}


def test_the_stop_takes_the_room_of_earlier_weights():
    store, first, last = (
        IncidentStore("incidents", max_bytes=400_000),
        incident(0),
        incident(1, action="stop"),
    )
    store.save(first, scene(model=nn.Linear(200, 200)))
    assert "weights" in files_of(first)
    store.save(last, scene(model=nn.Linear(200, 200)))
    assert files_of(last) - files_of(first) == {"weights"}


@settings(max_examples=20)
@given(
    st.integers(1, 5),
    st.integers(2_000, 200_000),
    st.lists(st.tuples(st.sampled_from(["fault", "spike"]), st.integers(0, 20_000)), min_size=1, max_size=8),
)
def test_the_bounds_hold_after_every_save(max_incidents, max_bytes, events):
    with tempfile.TemporaryDirectory() as folder:
        store = IncidentStore(folder, max_incidents=max_incidents, max_bytes=max_bytes)
        for step, (kind, size) in enumerate(events):
            store.save(incident(step, kind), scene(torch.ones(size), nn.Linear(60, 60)))
            assert 1 <= len(load_incidents(folder)) == len(set(os.listdir(folder)) - {".gitignore"}) <= max_incidents
            assert size_of(Path(folder)) <= max_bytes


def test_a_record_over_the_limit_is_a_warning(caplog):
    saved = incident()
    IncidentStore("incidents", max_bytes=10).save(saved)
    assert saved.directory is None
    assert "over the limit of 10" in caplog.text


@pytest.mark.parametrize("save_batch", [True, False])
def test_private_data_reaches_no_file_unless_the_batch_is_saved(save_batch):
    batch = {"salary": torch.full((4,), 73519.25), "name": ["Ada Quill"]}
    saved = explained()
    seen = replace(saved.diagnosis.tensors[0], minimum=-61234.5, error="cannot read 8642")
    saved.diagnosis = replace(saved.diagnosis, hint="log computed log(-97531)", tensors=(seen,))
    IncidentStore("incidents", save_batch=save_batch).save(saved, scene(batch))
    stored = b"".join(path.read_bytes() for path in saved.directory.iterdir())
    for secret in (batch["salary"].numpy().tobytes(), b"Ada Quill", b"61234.5", b"read 8642", b"(-97531)"):
        assert (secret in stored) == save_batch
    assert load_incidents("incidents")[0].diagnosis.lineno == 31
    assert saved.diagnosis.hint


def test_a_batch_that_cannot_be_stored_costs_only_the_batch(caplog):
    saved, endless = incident(), []
    endless.append(endless)
    IncidentStore("incidents").save(saved, scene(endless))
    assert files_of(saved) == {"incident", "setup", "weights"}
    assert "Could not prepare batch.safetensors" in caplog.text


def test_sharded_weights_are_left_out():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model, saved = fully_shard(nn.Linear(3, 2), mesh=init_device_mesh("cpu", (1,))), incident()
        optimizers = [torch.optim.Adam(model.parameters())]
        IncidentStore("incidents").save(saved, scene(model=model, optimizers=optimizers))
    finally:
        distributed.destroy_process_group()
    assert files_of(saved) == {"incident", "setup", "batch"}
