"""An emulator of Google Cloud Storage that refuses what the real service refuses."""

from tffs_emulator.emulator import Emulator
from tffs_emulator.faults import Fault
from tffs_emulator.request_log import RequestRecord

__all__ = ["Emulator", "Fault", "RequestRecord"]
