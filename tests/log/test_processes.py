import multiprocessing
import signal

import pytest
import torch

import pyhookext as hx
from tests.log import processes
from tests.log.making import assert_holds, logged, make_model, train, wait_for
from tests.support import python

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(tmp_path):
    """The processes are forks of one that has imported torch, which saves seconds for each."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["torch._dynamo", "pyhookext.public"])

    def start(function, *arguments):
        started.append(context.Process(target=function, args=(tmp_path, *arguments)))
        started[-1].start()
        return started[-1]

    yield start
    for each in started:
        each.kill()


def status_of(process):
    process.join(120)
    return process.exitcode


def test_a_live_run_opens_and_is_not_joined_and_a_killed_one_resumes(tmp_path, launch):
    process, folder = launch(processes.train_and_hang), tmp_path / "run"
    wait_for((tmp_path / "ready").exists)
    wait_for(lambda: len(hx.open_run(folder).history("fc1")["step"]) == processes.STEPS, 10)
    with pytest.raises(ValueError, match=f"process {process.pid} still writes there"):
        logged(folder, 1)
    process.kill()
    assert status_of(process) == -signal.SIGKILL
    outputs, state = torch.load(tmp_path / "expected")
    assert_holds(hx.open_run(folder), outputs)

    model, optimizer = make_model()
    with hx.watch(model, optimizer=optimizer, log=folder) as mon:
        mon.load_state_dict(state)
        outputs |= train(model, optimizer, range(10, 30), seed=1)
    assert_holds(hx.open_run(folder), outputs)


@pytest.mark.parametrize(
    ("handler", "status"), [(None, -signal.SIGTERM), (processes.exit_at_once, 7)]
)
def test_sigterm_loses_nothing_and_does_what_it_did(tmp_path, launch, handler, status):
    process = launch(processes.train_and_hang, handler)
    wait_for((tmp_path / "ready").exists)
    process.terminate()
    assert status_of(process) == status
    assert_holds(hx.open_run(tmp_path / "run"), torch.load(tmp_path / "expected")[0])


def test_sigterm_while_the_log_takes_a_step(tmp_path, launch):
    assert status_of(launch(processes.terminate_inside_the_log)) == -signal.SIGTERM
    assert_holds(hx.open_run(tmp_path / "run"), train(*make_model(), range(processes.STEPS)))


def test_an_exception_loses_nothing_and_forks_write_nothing(tmp_path):
    done = python("-m", "tests.log.processes", tmp_path, status=1)
    assert done.stdout.split() == ["0", "-15"]
    assert "on_nonfinite='skip'" in done.stderr
    assert done.stderr.count("Traceback") == 1
    run, outputs = hx.open_run(tmp_path / "run"), torch.load(tmp_path / "expected")
    means = [each.mean().item() for each in outputs.values()]
    assert run.history("fc1")["mean"][: len(means)].tolist() == pytest.approx(means, abs=1e-6)
    assert [each.step for each in run.incidents] == [processes.STEPS]
    assert run.first_nonfinite() == hx.NonFinite(processes.STEPS, "fc1", "output")


def test_a_full_disk_warns_once_and_the_log_goes_on_when_there_is_room(tmp_path, launch):
    assert status_of(launch(processes.fill_the_disk)) == 0
    outputs, (message,) = torch.load(tmp_path / "expected")
    assert "cannot write the log" in message
    assert "File too large" in message
    with pytest.warns(hx.Notice, match="it is missing"):
        run = hx.open_run(tmp_path / "run")
    assert_holds(run, {step: x for step, x in outputs.items() if not 4 <= step < 12})
    assert {each.suffix for each in (tmp_path / "run").iterdir()} == {".safetensors", ".closed"}


def test_two_ranks_that_resume_read_as_one(tmp_path, launch):
    ranks = [launch(processes.one_of_two_ranks, rank) for rank in range(2)]
    assert [status_of(each) for each in ranks] == [0, 0]
    first, second = (torch.load(tmp_path / f"expected{rank}") for rank in range(2))
    run = hx.open_run(tmp_path / "run")
    assert_holds(run, {step: torch.cat([first[step], second[step]]) for step in first})
    assert run.history("fc1.weight", at="param")["count"].tolist() == [32] * 12
