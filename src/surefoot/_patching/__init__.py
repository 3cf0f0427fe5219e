"""Everything that surefoot replaces for the whole process, and the flag that turns it all off. Imports no torch."""

from surefoot._patching.flag import own_calls
from surefoot._patching.installing import Installer, PatchGroup
from surefoot._patching.wrapping import around, ignore, wrap

__all__ = ["Installer", "PatchGroup", "around", "ignore", "own_calls", "wrap"]
