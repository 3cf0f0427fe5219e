import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from surefoot import load_incidents
from surefoot._incidents import IncidentStore
from surefoot._incidents.archive import read_archive
from tests.incidents.builders import explained, files_of, incident, scene

resource = pytest.importorskip("resource", reason="needs POSIX limits and signals")


def assert_all_open(directory):
    incidents = load_incidents(directory)
    for saved in incidents:
        for path in saved.directory.glob("*.safetensors"):
            read_archive(path, torch.device("cpu"))
    return incidents


@contextmanager
def file_size_limit(limit):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("may not mount a file system")
    yield disk
    subprocess.run(["umount", disk], check=True)


def test_a_write_cut_short_keeps_the_record_and_the_files_that_fit(caplog):
    saved = incident()
    with file_size_limit(50_000):
        IncidentStore("incidents").save(saved, scene(torch.ones(100_000)))
    assert files_of(saved) == {"incident", "setup", "weights"}
    assert "Could not write batch.safetensors" in caplog.text
    assert len(assert_all_open("incidents")) == 1


def test_no_room_even_for_the_record_loses_no_earlier_incident(caplog):
    store, lost = IncidentStore("incidents", max_incidents=1), incident(2, action="stop")
    store.save(incident(1), scene())
    with file_size_limit(100):
        store.save(lost, scene())
    assert lost.directory is None
    assert "Could not save the incident of step 2" in caplog.text
    assert sorted(os.listdir("incidents")) == [".gitignore", "step-000001"]
    store.save(incident(3, action="stop"), scene())
    assert [saved.step for saved in assert_all_open("incidents")] == [3]


def test_a_full_disk_costs_warnings_and_leaves_earlier_incidents_whole(small_disk, caplog):
    store = IncidentStore(small_disk)
    for step in range(40):
        store.save(explained(step), scene(torch.ones(10_000)))
    assert "No space left on device" in caplog.text
    incidents = assert_all_open(small_disk)
    assert files_of(incidents[0]) == {"incident", "setup", "batch", "weights"}
    assert len(incidents) == len(set(os.listdir(small_disk)) - {".gitignore"}) < 40


def test_a_disk_that_turns_read_only_costs_a_warning(small_disk, caplog):
    store = IncidentStore(small_disk)
    store.save(incident(0), scene())
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    store.save(incident(1), scene())
    assert "Read-only file system" in caplog.text
    assert [saved.step for saved in assert_all_open(small_disk)] == [0]


def test_a_read_only_folder_costs_a_warning(caplog):
    Path("incidents").mkdir(mode=0o555)
    if os.access("incidents", os.W_OK):
        pytest.skip("this user may write anywhere")
    IncidentStore("incidents").save(incident(), scene())
    assert "Permission denied" in caplog.text


def test_a_file_in_the_folders_place_costs_a_warning(caplog):
    Path("incidents").write_text("mine")
    IncidentStore("incidents").save(incident(), scene())
    assert "Could not save the incident" in caplog.text
    assert Path("incidents").read_text() == "mine"


# Each child is killed at one more file operation than the last, until one gets through a whole save. The
# final child is killed by the kernel in the middle of writing its tensors.
KILLED_WRITERS = """
import itertools, os, resource, signal, sys, torch
from surefoot._incidents import IncidentStore
from tests.incidents.builders import incident, scene

def die_at(operation):
    count = itertools.count()
    def audit(event, _):
        if event.startswith(("open", "os.", "shutil.")) and event != "os.kill" and next(count) == operation:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(audit)

def die_mid_file():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

def save_in_child(folder, doom):
    store = IncidentStore(folder, max_incidents=2)
    store.save(incident(0), step)
    store.save(incident(1), step)
    if (child := os.fork()) == 0:
        doom()
        store.save(incident(2), step)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(folder, status)
    return status

step = scene(torch.ones(20_000))
operation = 0
while save_in_child(str(operation), lambda: die_at(operation)):
    operation += 1
save_in_child("mid-file", die_mid_file)
"""


def test_a_process_killed_at_any_point_of_a_save_leaves_only_whole_incidents():
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, "-c", KILLED_WRITERS], env=environment, text=True)
    statuses = dict(line.split() for line in output.splitlines())
    assert set(map(int, statuses.values())) == {0, -signal.SIGKILL, -signal.SIGXFSZ}
    outcomes = set()
    for folder in statuses:
        incidents = assert_all_open(folder)
        assert all(files_of(saved) == {"incident", "setup", "batch", "weights"} for saved in incidents)
        outcomes.add(tuple(saved.step for saved in incidents))
    assert outcomes == {(0, 1), (0, 1, 2), (0, 2)}
