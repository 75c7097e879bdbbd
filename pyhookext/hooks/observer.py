"""What `hook`, `capture` and `watch` hand back has this in common."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor

from pyhookext.errors import NoDataError
from pyhookext.hooks.attachment import Attachment
from pyhookext.hooks.sites import Site, Sites

_Value = TypeVar("_Value")
_Observer = TypeVar("_Observer", bound="Observer")


class Observer:
    """Open until `close()`, or until its `with` block ends."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def tap(self, name: str, tensor: Tensor) -> Tensor:
        """Observe any tensor under `name`, and return it."""
        self._attachment.tap(name, tensor)
        return tensor

    def close(self) -> None:
        """Remove the hooks. What was seen stays readable."""
        self._attachment.close()

    def __enter__(self: _Observer) -> _Observer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Readings:
    """Knows which sites have a value."""

    # Completes "the layer did not run ...".
    period: str

    def names(self, at: str) -> Iterable[str]:
        raise NotImplementedError

    def has(self, site: Site) -> bool:
        raise NotImplementedError


class SiteMapping(Mapping[str, _Value]):
    """From name to value for one `at`. It lists the sites that have data, in the model's order."""

    def __init__(self, sites: Sites, readings: Readings, at: str | None = None) -> None:
        self._sites, self._readings = sites, readings
        self._at = sites.ats[0] if at is None else at
        sites.check_at(self._at)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._readings.has((name, self._at))

    def __iter__(self) -> Iterator[str]:
        return iter(self._sites.ordered(self._readings.names(self._at)))

    def __len__(self) -> int:
        return len(list(self._readings.names(self._at)))

    def __repr__(self) -> str:
        names = list(self)
        shown = ", ".join([*map(repr, names[:6]), *(["..."] if len(names) > 6 else [])])
        return f"<{type(self).__name__} of {len(names)} {self._at} sites: {shown or 'none yet'}>"

    def _site_with_data(self, name: str) -> Site:
        if name not in self:
            raise self._no_data(name)
        return name, self._at

    def _no_data(self, name: str) -> NoDataError:
        return self._sites.no_data((name, self._at), self, self._readings.period)
