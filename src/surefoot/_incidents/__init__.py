"""Incidents: the record, its folder on disk, and replaying it. Only saving and replaying import torch."""

from surefoot._incidents.incident import Incident
from surefoot._incidents.loading import load_incidents, load_readable, raise_together
from surefoot._incidents.scene import Scene
from surefoot._incidents.serial import from_json, to_json
from surefoot._incidents.store import IncidentStore

__all__ = [
    "Incident",
    "IncidentStore",
    "Scene",
    "from_json",
    "load_incidents",
    "load_readable",
    "raise_together",
    "to_json",
]
