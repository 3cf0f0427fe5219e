import shutil
import subprocess
from pathlib import Path

import pytest

from surefoot import Incident
from surefoot._incidents import IncidentStore

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def untracked_after_saving_in(directory):
    subprocess.run(["git", "init", "--quiet"], check=True)
    Path("train.py").touch()
    incident = Incident(step=3, kind="fault", action="skip", message="Step 3 skipped.")
    IncidentStore(directory).save(incident)
    assert incident.directory.is_dir()
    return subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard"], text=True).split()


@pytest.mark.parametrize("directory", ["incidents", "runs/first/incidents", "."])
def test_git_ignores_the_incidents_and_nothing_else(directory):
    assert untracked_after_saving_in(directory) == ["train.py"]


def test_a_folder_from_an_earlier_release_is_ignored_from_the_next_incident_on():
    Path("incidents/step-000001").mkdir(parents=True)
    Path("incidents/step-000001/incident.json").touch()
    assert untracked_after_saving_in("incidents") == ["train.py"]
