import re

import pytest

from examples import int8_ranges, linear_probe, outlier_channels

pytestmark = pytest.mark.pretrained


def test_outlier_channels(tmp_path, capsys):
    outlier_channels.main(tmp_path)
    printed = capsys.readouterr().out
    first, others = re.findall(r"tokens of h\.3: (\d+) in channel 447", printed)
    assert 1600 < int(first) < 1900
    assert 30 < int(others) < 70
    assert re.search(rf"h\.3 +{int(first) // 10}\d\.\d +447", printed)


def test_int8_ranges(tmp_path):
    errors = int8_ranges.main(tmp_path)
    assert len(errors) == 6
    assert all(each["quantile"][0] < each["min/max"][0] for each in errors.values())


def test_linear_probe(tmp_path):
    accuracies = linear_probe.main(tmp_path)
    # The embedding of the last word cannot know the subject.
    assert accuracies["wte"] == 0.5
    assert accuracies["h.3"] > 0.9
