"""Each sink against the real library, by reading back what it wrote."""

import itertools
import json
import math
import struct
import warnings

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import pyhookext as hx
from pyhookext.errors import Notice
from tests.reference import assert_stats
from tests.reports.making import chain, watched


@pytest.fixture
def batches():
    return [torch.randn(5000).relu(), 3 * torch.randn(5000) + 1, torch.full((7,), math.nan)]


def send(batches, to, **options):
    return watched(chain(layer=nn.Identity()), batches, at="output", to=to, **options)


def assert_histogram(x, counts, edges):
    assert sum(counts) == len(x)
    assert (edges[0], edges[-1]) == (x.min(), x.max())
    below = itertools.accumulate(counts[:-1])
    assert list(below) == pytest.approx([(x < edge).sum().item() for edge in edges[1:-1]], abs=15)


def test_a_function_gets_each_recorded_step_alone(batches):
    got = {}
    send(batches, got.__setitem__, every=2)
    assert list(got) == [0, 2]
    for step, stats in got.items():
        assert_stats(stats["layer", "output"], batches[step])


def test_a_failing_sink_warns_once_and_is_tried_again(batches):
    steps = []

    def fail(step, stats):
        steps.append(step)
        raise OSError("disk full")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        report = send(batches, fail)
    assert steps == report.history("layer")["step"].tolist() == [0, 1, 2]
    assert [each.category for each in caught] == [Notice]
    assert "disk full" in str(caught[0].message)


@pytest.mark.parametrize("to", ["runs/", SummaryWriter, 3])
def test_what_is_no_sink_is_refused_at_once(to):
    with pytest.raises(TypeError, match="SummaryWriter, a W&B run or a function"):
        hx.watch(nn.Identity(), to=to)


def tensorboard_events(folder, batches, **options):
    with SummaryWriter(folder) as writer:
        send(batches, writer, **options)
    return EventAccumulator(str(folder), {"histograms": 0}).Reload()


def test_tensorboard(tmp_path, batches):
    events = tensorboard_events(tmp_path, batches)
    stds = {each.step: each.value for each in events.Scalars("hx.output/layer/std")}
    assert stds == pytest.approx({step: batches[step].std().item() for step in (0, 1)})
    assert [each.value for each in events.Scalars("hx.output/layer/nan")] == [0, 0, 7]
    for x, event in zip(batches[:2], events.Histograms("hx.output/layer/histogram"), strict=True):
        histogram = event.histogram_value
        assert histogram.sum_squares == pytest.approx(x.square().sum().item())
        assert_histogram(x, histogram.bucket[1:], histogram.bucket_limit)


def test_tensorboard_gets_the_users_own_bins(tmp_path):
    x = torch.tensor([-5, 0.5, 0.6, 1.5, 9])
    events = tensorboard_events(tmp_path, [x], histogram=hx.Bins(2, 0, 2))
    histogram = events.Histograms("hx.output/layer/histogram")[0].histogram_value
    assert (histogram.bucket_limit, histogram.bucket) == ([-5, 0, 1, 2, 9], [0, 1, 2, 1, 1])


def test_tensorboard_takes_odd_values(tmp_path):
    odd = [[0, 0], [3], [1.7e308, -1.7e308], [5e-324, 0]]
    events = tensorboard_events(tmp_path, [torch.tensor(x, dtype=torch.float64) for x in odd])
    histograms = events.Histograms("hx.output/layer/histogram")
    assert [sum(each.histogram_value.bucket) for each in histograms] == [2, 1, 2, 2]


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        import wandb

        yield wandb
        wandb.teardown()


def offline_run(wandb, folder):
    quiet = ("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "silent")
    settings = wandb.Settings(console="off", **dict.fromkeys(quiet, True))
    return wandb.init(dir=str(folder), mode="offline", settings=settings)


def wandb_rows(folder):
    """The history in a run's file: a LevelDB log of protobuf records, in blocks of 32 KiB."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()  # Waits for the process that writes the file.
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, place, pending, rows = file.read_bytes(), 7, b"", []
    while place + 7 <= len(data):
        _, length, part = struct.unpack_from("<IHB", data, place)
        pending += data[place + 7 : place + 7 + length]
        place += 7 + length
        if (left := -place % 32768) < 7:
            place += left
        if part in (1, 4):
            items, pending = Record.FromString(pending).history.item, b""
            rows.append({x.key or ":".join(x.nested_key): json.loads(x.value_json) for x in items})
    return [row for row in rows if row]


@pytest.mark.slow
def test_wandb(wandb, tmp_path, batches):
    with offline_run(wandb, tmp_path) as run:
        send(batches, run)
    rows = wandb_rows(tmp_path)
    assert [row["hx_step"] for row in rows] == [0, 1, 2]
    assert {key for row in rows for key in row if "step" in key} == {"_step", "hx_step"}
    assert [row["hx.output/layer/nan"] for row in rows] == [0, 0, 7]
    for x, row in zip(batches[:2], rows, strict=False):
        assert row["hx.output/layer/std"] == pytest.approx(x.std().item())
        assert_histogram(x, *(row[f"hx.output/layer/histogram:{k}"] for k in ("values", "bins")))


@pytest.mark.slow
@pytest.mark.parametrize("numbered", [False, True])
def test_wandb_keeps_the_users_own_rows_and_steps(wandb, tmp_path, numbered):
    model = nn.Identity()
    with offline_run(wandb, tmp_path), hx.watch(model, at="output", to=wandb) as mon:
        for step in range(4):
            model(torch.tensor([10.0 * step]))
            mon.step()
            wandb.log({"loss": step}, step=step if numbered else None)
    rows = wandb_rows(tmp_path)
    got = [(row["_step"], row["loss"], row["hx.output/(model)/mean"]) for row in rows]
    assert got == [(step, step, 10 * step) for step in range(4)]
