"""One way to check what `hook`, `capture` and `watch` each saw in a single pass."""

import pytest
import torch

import pyhookext as hx
from tests.reference import assert_stats

ENTRY_POINTS = ("hook", "capture", "watch")


class Seen:
    def __init__(self, kind, model, layers, at="output"):
        self.kind, self.events = kind, []
        if kind == "hook":
            self.observer = hx.hook(model, layers, self.events.append, at=at)
        else:
            self.observer = getattr(hx, kind)(model, layers, at=at)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.observer.close()

    def check(self, name, at, *calls):
        """The site must have seen exactly these tensors, one per call."""
        if self.kind == "watch":
            assert_stats(self.observer.at(at)[name], *calls)
            return
        found = self._calls(name, at) if self.kind == "hook" else self.observer.at(at).calls(name)
        found = [each.to_dense().cpu() for each in found]
        torch.testing.assert_close(found, [each.detach().cpu() for each in calls], rtol=0, atol=0)

    def check_passes(self, name, at, *passes):
        """One tensor for each pass. A capture holds the last."""
        if self.kind == "hook":
            found = [each.tensor for each in self.events if (each.name, each.at) == (name, at)]
            torch.testing.assert_close(found, [x.detach() for x in passes], rtol=0, atol=0)
        else:
            self.check(name, at, *(passes if self.kind == "watch" else passes[-1:]))

    def names(self, at="output"):
        if self.kind == "hook":
            return {each.name for each in self.events if each.at == at}
        return set(self.observer.at(at))

    def check_missing(self, name, at, reason):
        if self.kind == "hook":
            assert not self._calls(name, at)
            return
        assert name not in list(self.observer.at(at))
        with pytest.raises(KeyError, match=reason):
            self.observer.at(at)[name]

    def _calls(self, name, at):
        events = [each for each in self.events if (each.name, each.at) == (name, at)]
        calls = {}
        for event in sorted(events, key=lambda event: (event.call, event.shard)):
            assert event.shard not in calls.setdefault(event.call, {})
            calls[event.call][event.shard] = event.tensor.cpu()
        return [torch.cat([*x.values()]) if len(x) > 1 else x[0] for x in calls.values()]
