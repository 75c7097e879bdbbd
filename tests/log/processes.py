"""Runs that end badly, each in a process of its own. Each saves what it has trained."""

import os
import resource
import signal
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import pyhookext as hx
from pyhookext.monitor import step_log
from tests.log.making import batch, make_model, train

STEPS = 25


def start(folder, **options):
    model, optimizer = make_model()
    mon = hx.watch(model, optimizer=optimizer, log=folder / "run", **options)
    return model, optimizer, mon


def train_and_hang(folder, handler=None):
    if handler:
        signal.signal(signal.SIGTERM, handler)
    model, optimizer, mon = start(folder)
    outputs = train(model, optimizer, range(10))
    state = mon.state_dict()
    torch.save((outputs | train(model, optimizer, range(10, STEPS)), state), folder / "expected")
    (folder / "ready").touch()
    time.sleep(600)


def exit_at_once(*_):
    os._exit(7)


def terminate_inside_the_log(folder):
    def copy_and_terminate(table):
        if mon._recorder.step == STEPS - 1:
            signal.raise_signal(signal.SIGTERM)
        return copy_step(table)

    copy_step, step_log.copy_step = step_log.copy_step, copy_and_terminate
    model, optimizer, mon = start(folder)
    train(model, optimizer, range(STEPS))
    time.sleep(600)


def fill_the_disk(folder):
    model, optimizer, mon = start(folder)
    limits, outputs = resource.getrlimit(resource.RLIMIT_FSIZE), {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(STEPS):
            room = 100 if 5 <= step < 20 else limits[0]
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            outputs |= train(model, optimizer, [step])
            if step % 2:
                mon.state_dict()
        mon.close()
    torch.save((outputs, [str(each.message) for each in caught]), folder / "expected")


def one_of_two_ranks(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    # Their windows end at different steps.
    step_log.WINDOW_ROWS = 50 + 30 * rank
    model, optimizer = make_model()
    replica, outputs = torch.nn.parallel.DistributedDataParallel(model), {}
    model.fc1.register_forward_hook(lambda *args: outputs.update({step: args[2].detach().double()}))
    state = None
    for steps, seed in ((range(15), rank), (range(8, 12), rank + 2)):
        options = {"at": ("output", "param"), "optimizer": optimizer, "log": folder / "run"}
        with hx.watch(replica, **options) as mon:
            if state:
                mon.load_state_dict(state)
            for step in steps:
                optimizer.zero_grad()
                replica(batch(step, seed)).square().mean().backward()
                optimizer.step()
                state = mon.state_dict(all_ranks=True) if step == 7 else state
        dist.barrier()
    torch.save({step: outputs[step] for step in range(12)}, folder / f"expected{rank}")
    dist.destroy_process_group()


def fork_and_raise(folder):
    model, optimizer, _ = start(folder, on_nonfinite="raise")
    outputs = train(model, optimizer, range(5))
    loader = torch.utils.data.DataLoader(range(5, STEPS), batch_size=None, num_workers=1)
    outputs |= train(model, optimizer, loader)
    for end in (sys.exit, lambda: signal.raise_signal(signal.SIGTERM)):
        if not (child := os.fork()):
            train(model, optimizer, range(3), seed=1)
            end()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    torch.save(outputs, folder / "expected")
    model(batch(STEPS) * torch.nan).sum().backward()
    optimizer.step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    fork_and_raise(Path(sys.argv[1]))
