"""Real processes: killed, out of space, in each other's way, and as the ranks of a job."""

import itertools
import multiprocessing
import os
import random
import resource
import signal
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import pyhookext as hx
from pyhookext.errors import Notice
from pyhookext.store import folder as folders
from tests.reference import assert_channels
from tests.store.making import assert_rows, collect_texts, kept_tokens, shard_files, texts
from tests.store.on_ranks import DATA, build
from tests.support import on_two_ranks, python

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")]
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def start():
    """Runs a function in a forked process, which spares it the import of torch."""
    started = []

    def start(function):
        # The threads of the parent's pool do not exist in the child.
        started.append(FORK.Process(target=lambda: (torch.set_num_threads(1), function())))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def exit_code(process):
    process.join(120)
    return process.exitcode


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def assert_whole(folder, batches):
    expected, store = kept_tokens(batches), hx.open_store(folder)
    assert_rows(store["h.1"], expected)
    assert_channels(store.stats("h.1"), [expected[0]], 1)
    others = set(folder.rglob("*")) - set(shard_files(folder))
    assert {each.name for each in others} <= {"rank-00000", "manifest.jsonl", "lock"}


def test_killed_again_and_again_at_any_moment(tmp_path, start):
    batches, delays = texts(60), random.Random(0)

    def collect():
        # It cannot end before it is killed.
        collect_texts(tmp_path, itertools.chain(batches, iter(signal.pause, 0)), shard_bytes=1)

    for shards in range(1, 40, 6):
        process = start(collect)
        wait_until(lambda shards=shards: len(shard_files(tmp_path)) > shards)
        time.sleep(delays.random() * 0.01)
        process.kill()
        assert exit_code(process) == -signal.SIGKILL
        with pytest.warns(Notice, match="unfinished"):
            rows = hx.open_store(tmp_path)["h.1"]
        assert_rows(rows, [each[: len(rows)] for each in kept_tokens(batches)])
    collect_texts(tmp_path, batches)
    assert_whole(tmp_path, batches)


@pytest.mark.parametrize("syncs", range(7))
def test_killed_at_each_step_of_writing(tmp_path, start, syncs):
    def collect():
        count = itertools.count()
        os.fsync = lambda _: next(count) == syncs and os.kill(os.getpid(), signal.SIGKILL)
        collect_texts(tmp_path)

    assert exit_code(start(collect)) == -signal.SIGKILL
    collect_texts(tmp_path)
    assert_whole(tmp_path, texts())


@pytest.mark.parametrize(
    ("limit", "batches"),
    [(100, texts()), (6000, [*texts(4), *texts(4, size=200)]), (4000, texts(40, size=1))],
    ids=["first line", "shard", "later line"],
)
def test_no_space_for_a_file(tmp_path, start, limit, batches):
    def collect():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
        with pytest.raises(OSError, match=r"Cannot write .*too large") as caught:
            collect_texts(tmp_path, batches, shard_bytes=1)
        assert isinstance(caught.value, hx.Error)

    assert exit_code(start(collect)) == 0
    assert bool(shard_files(tmp_path)) == (limit > 100)
    collect_texts(tmp_path, batches)
    assert_whole(tmp_path, batches)


def test_second_writer_is_refused(tmp_path, start):
    go_on = FORK.Event()

    def pausing():
        yield from texts()[:4]
        assert go_on.wait(60)
        yield from texts()[4:]

    process = start(lambda: collect_texts(tmp_path, pausing()))
    wait_until(lambda: shard_files(tmp_path))
    with pytest.raises(hx.Error, match="Another process is collecting"):
        collect_texts(tmp_path)
    go_on.set()
    assert exit_code(process) == 0
    assert_whole(tmp_path, texts())


def test_workers_of_a_killed_run_do_not_keep_the_lock(tmp_path, start):
    def dying():
        for number, batch in enumerate(DataLoader(texts(), None, num_workers=1)):
            if number == 5:
                os.kill(os.getpid(), signal.SIGKILL)
            yield batch

    process = start(lambda: collect_texts(tmp_path, dying()))
    wait_until(lambda: not process.is_alive())
    assert process.exitcode == -signal.SIGKILL
    collect_texts(tmp_path)
    assert_whole(tmp_path, texts())


def test_without_numpy(tmp_path):
    script = f"""
import sys
sys.modules["numpy"] = None
import torch, pyhookext as hx
x = torch.randn(6, 3)
store = hx.collect(torch.nn.ReLU(), x.split(2), "", {str(tmp_path)!r}, dtype=torch.bfloat16)
assert torch.equal(next(store.batches("", 6)), x.relu().bfloat16())
print(store.stats("").count, len(store[""].samples))
"""
    assert python("-c", script).stdout == "18 6\n"


def test_ranks_without_a_process_group(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_PATIENCE_SECONDS", 0.1)

    def collect(rank, ranks=2, layer=""):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        return hx.collect(nn.Sequential(nn.Identity()), [DATA[rank::2]], layer, tmp_path)

    with pytest.warns(Notice, match="1 of 2 ranks are done"):
        collect(1)
    with pytest.raises(hx.Error, match="2 ranks, not with 3"):
        collect(0, ranks=3)
    with pytest.raises(hx.Error, match="the layers"):
        collect(0, layer="0")
    rows = collect(0)[""]
    assert torch.equal(rows[rows.samples.argsort()], DATA)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return on_two_ranks("tests.store.on_ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", ["replicated", "sharded", "by_hand", "one_idle", "alone"])
def test_ranks_make_one_store_with_each_sample_once(job, name):
    store, expected = hx.open_store(job / name), build().eval()[:2](DATA)
    samples, order = store["1"].samples.sort()
    assert samples.tolist() == list(range(0, 22, 2) if name == "one_idle" else range(11))
    torch.testing.assert_close(store["1"][order], expected)
    assert_channels(store.stats("1"), [store["1"][:]], 1)
