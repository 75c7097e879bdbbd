"""`hx.watch` and the `Monitor` that it returns."""

import copy
from collections.abc import Iterable

from torch import nn

from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.observer import Observer, SiteMapping
from pyhookext.hooks.selection import Layers
from pyhookext.hooks.sites import parse_at
from pyhookext.kernels.binning import Bins, binning_for
from pyhookext.monitor.recorder import Recorder
from pyhookext.reports.report import Report
from pyhookext.statistics.stats import Stats


class Monitor(Observer, SiteMapping[Stats]):
    """From layer name to the `Stats` of everything seen since the start or `reset()`."""

    def __init__(self, attachment: Attachment, recorder: Recorder) -> None:
        Observer.__init__(self, attachment)
        SiteMapping.__init__(self, attachment.sites, recorder)
        self._recorder = recorder

    def reset(self) -> None:
        """Forget what was seen, and go on watching."""
        self._recorder.reset()

    def report(self) -> Report:
        """A frozen copy on the host, which reads like the monitor and prints as a table."""
        stats = {(name, at): each for at in self._sites.ats for name, each in self.at(at).items()}
        return Report(copy.deepcopy(self._sites), stats)

    def __str__(self) -> str:
        return str(self.report())


def watch(
    model: nn.Module,
    layers: Layers = None,
    *,
    at: str | Iterable[str] = ("output", "grad_output"),
    histogram: bool | Bins = True,
) -> Monitor:
    """Keep running statistics of a model's layers, on their own devices.

        with hx.watch(model) as mon:
            model(x).sum().backward()
        print(mon.report())
        mon["fc1"].std, mon.at("grad_output")["fc1"].l2

    `layers=None` watches every leaf module.
    """
    recorder = Recorder(binning_for(histogram))
    return Monitor(Attachment(model, layers, parse_at(at), recorder), recorder)
