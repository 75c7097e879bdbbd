"""The names that `pyhookext` exports."""

from pyhookext.buffers.capture import Capture, capture
from pyhookext.checkpoints.loading import load_checkpoint
from pyhookext.checkpoints.reading import read_checkpoint
from pyhookext.checkpoints.remapping import remap_on_load
from pyhookext.checkpoints.saving import save_checkpoint
from pyhookext.comparison.compare import compare
from pyhookext.comparison.result import Comparison
from pyhookext.devices.locating import placement
from pyhookext.devices.moving import move
from pyhookext.devices.resolving import resolve_device
from pyhookext.errors import Error, Notice
from pyhookext.hooks.callback import Event, hook
from pyhookext.hooks.observer import Observer
from pyhookext.incidents.explain import explain
from pyhookext.kernels.backends import backend
from pyhookext.kernels.binning import Bins
from pyhookext.monitor.monitor import Monitor
from pyhookext.monitor.watch import watch
from pyhookext.record.incident import Incident
from pyhookext.record.nonfinite import NonFinite
from pyhookext.reports.findings.finding import Finding
from pyhookext.reports.opening import open_run
from pyhookext.reports.report import Report
from pyhookext.statistics.stats import Stats, stats
from pyhookext.store.collect import collect
from pyhookext.store.reading import open_store
from pyhookext.wrappers import unwrap

__all__ = [
    "Bins",
    "Capture",
    "Comparison",
    "Error",
    "Event",
    "Finding",
    "Incident",
    "Monitor",
    "NonFinite",
    "Notice",
    "Observer",
    "Report",
    "Stats",
    "backend",
    "capture",
    "collect",
    "compare",
    "explain",
    "hook",
    "load_checkpoint",
    "move",
    "open_run",
    "open_store",
    "placement",
    "read_checkpoint",
    "remap_on_load",
    "resolve_device",
    "save_checkpoint",
    "stats",
    "unwrap",
    "watch",
]
