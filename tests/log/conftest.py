import pytest

from pyhookext.monitor import step_log


@pytest.fixture
def short_windows(monkeypatch):
    """A few steps of the small model fill a segment."""
    monkeypatch.setattr(step_log, "DELIVERY_ROWS", 20)
    monkeypatch.setattr(step_log, "WINDOW_ROWS", 50)
