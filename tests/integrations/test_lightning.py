import inspect
import json
import os

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import pyhookext as hx
from pyhookext.integrations.lightning import WatchCallback
from tests.reference import assert_stats
from tests.support import hook_count, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning"),
    pytest.mark.filterwarnings("error::pyhookext.errors.Notice"),
]
# Not in every supported release of Lightning.
WEIGHTS_ONLY = dict.fromkeys({"weights_only"} & {*inspect.signature(Trainer.fit).parameters}, True)
SAVES_ON_EXCEPTION = "save_on_exception" in inspect.signature(ModelCheckpoint).parameters


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.fc, self.outputs = nn.Linear(8, 4), []

    def training_step(self, batch):
        self.outputs.append(self.fc(batch))
        return self.outputs[-1].float().square().mean()

    def validation_step(self, batch):
        self.fc(batch + 1000)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class TwoOptimizers(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD([each], lr=0.01) for each in self.parameters()]


def trainer(callback, kind=Trainer, **options):
    switches = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = {**dict.fromkeys(switches, False), "accelerator": "cpu", "max_epochs": 1}
    return kind(**{**defaults, "callbacks": [callback], **options})


def batches(count=4):
    return torch.utils.data.DataLoader(torch.randn(16 * count, 8), batch_size=16)


def steps(callback):
    return callback.monitor.history("fc")["step"].tolist()


@pytest.mark.parametrize("every", [1, 2])
def test_accumulation_counts_as_one_step_and_validation_not_at_all(tmp_path, every):
    module, logger = Regression(), TensorBoardLogger(tmp_path)
    callback = WatchCallback(every=every, to=logger, save_to=tmp_path / "run.json")
    options = {"accumulate_grad_batches": 2, "val_check_interval": 1, "logger": logger}
    trainer(callback, **options).fit(module, batches(6), batches(1))

    recorded = list(range(0, 3, every))
    assert steps(callback) == recorded
    assert_stats(
        callback.monitor["fc"], *(module.outputs[2 * i + j] for i in recorded for j in (0, 1))
    )
    assert hook_count(module) == 0
    assert json.loads((tmp_path / "run.json").read_text())["steps"] == 3
    counts = EventAccumulator(logger.log_dir).Reload().Scalars("hx.grad_output/fc/count")
    assert [(each.step, each.value) for each in counts] == [(step, 128) for step in recorded]


def test_resuming_from_a_checkpoint_and_fitting_again(tmp_path):
    before, after, callback = Regression(), Regression(), WatchCallback()
    first = trainer(WatchCallback())
    first.fit(before, batches(), batches(1))
    first.save_checkpoint(tmp_path / "a.ckpt")

    second = trainer(callback, max_epochs=2)
    second.fit(after, batches(), batches(1), ckpt_path=tmp_path / "a.ckpt", **WEIGHTS_ONLY)
    assert steps(callback) == list(range(8))
    second.fit_loop.max_epochs = 3
    second.fit(after, batches(), batches(1))
    assert steps(callback) == list(range(12))
    assert_stats(callback.monitor["fc"], *before.outputs, *after.outputs)


def test_a_resumed_run_goes_on_in_its_log(tmp_path):
    before, after = Regression(), Regression()
    options = {"log": tmp_path / "log", "on_spike": "warn", "explain": True}
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    first = [WatchCallback(**options), saver]
    trainer(None, callbacks=first, enable_checkpointing=True, max_epochs=2).fit(
        before, batches(), batches(1)
    )
    trainer(WatchCallback(**options), max_epochs=3).fit(
        after, batches(), batches(1), ckpt_path=tmp_path / "epoch=0.ckpt", **WEIGHTS_ONLY
    )
    run = hx.open_run(tmp_path / "log")
    assert run.history("fc")["step"].tolist() == list(range(12))
    assert_stats(run["fc"], *before.outputs[:4], *after.outputs)


def test_a_scalers_gradients_are_unscaled_and_its_skipped_steps_counted():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-30)
    module, callback = Regression(), WatchCallback(on_nonfinite="raise")
    precision = MixedPrecision("16-mixed", "cpu", scaler)
    trainer(callback, plugins=[precision]).fit(module, batches(), batches(1))
    history = callback.monitor.history("fc", "grad_output")
    assert (history["posinf"] > 0).tolist() == [True, False, False, False]
    expected = [(each.float() / 32).norm().item() for each in module.outputs[1:]]
    assert history["l2"][1:].tolist() == pytest.approx(expected, rel=1e-2)
    assert callback.monitor.report().findings == ()


def test_validation_is_left_out_of_a_compiled_module_too():
    module, callback = Regression(), WatchCallback()
    module.fc = torch.compile(module.fc, backend="aot_eager", fullgraph=True)
    trainer(callback, val_check_interval=2).fit(module, batches(), batches(1))
    assert_stats(callback.monitor["fc"], *module.outputs)
    assert callback.monitor.history("fc", "grad_output")["count"].tolist() == [64] * 4


def test_several_optimizers_make_one_step():
    module, callback = TwoOptimizers(), WatchCallback()
    trainer(callback).fit(module, batches(), batches(1))
    assert steps(callback) == [0, 1, 2, 3]
    assert_stats(callback.monitor["fc"], *module.outputs)


class ZeroOptimizer:
    """As DeepSpeed's: no `Optimizer`, with a loss scale, and a step of the inner one per group."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups
        self.state, self.loss_scale, self.dynamic_loss_scale = optimizer.state, 2.0**40, True

    def zero_grad(self):
        self.optimizer.zero_grad()

    def step(self):
        gradients = [each.grad for group in self.param_groups for each in group["params"]]
        if all(each.div_(self.loss_scale).isfinite().all() for each in gradients):
            for group in self.param_groups:
                self.optimizer.param_groups = [group]
                self.optimizer.step()
            self.optimizer.param_groups = self.param_groups
            self.loss_scale *= 2
        else:
            self.loss_scale = 16.0
        self.zero_grad()


class DeepSpeedPrecision(Precision):
    def forward_context(self):
        return torch.autocast("cpu", torch.float16)

    def backward(self, tensor, model, optimizer):
        (tensor * optimizer.loss_scale).backward()

    def optimizer_step(self, optimizer, model, closure):
        closure()
        optimizer.step()


class DeepSpeedStrategy(SingleDeviceStrategy):
    def setup_optimizers(self, trainer):
        groups = [{"params": [each]} for each in self.model.parameters()]
        self.optimizers = [ZeroOptimizer(torch.optim.SGD(groups, lr=0.01))]


def test_deepspeed_makes_one_step_per_step_and_its_scale_is_taken_out():
    module, callback = Regression(), WatchCallback(on_nonfinite="raise")
    strategy = DeepSpeedStrategy(precision_plugin=DeepSpeedPrecision())
    trainer(callback, strategy=strategy, accumulate_grad_batches=2).fit(module, batches(8))
    history = callback.monitor.history("fc", "grad_output")
    assert history["step"].tolist() == [0, 1, 2, 3]
    assert (history["posinf"] > 0).tolist() == [True, False, False, False]
    expected = torch.stack(module.outputs[2:]).float().reshape(3, -1).norm(dim=1) / 64
    assert history["l2"][1:].tolist() == pytest.approx(expected.tolist(), rel=1e-2)


def test_a_run_that_raises_leaves_its_report_and_no_hooks(tmp_path):
    module, data = Regression(), batches()
    data.dataset[20] = torch.nan
    callback = WatchCallback(on_nonfinite="raise", save_to=tmp_path / "run.json")
    with pytest.raises(FloatingPointError, match="'fc', in step 1"):
        trainer(callback).fit(module, data, batches(1))
    assert module.fc.weight.isfinite().all()
    assert hook_count(module) == 0
    assert json.loads((tmp_path / "run.json").read_text())["first_nonfinite"]["step"] == 1


def test_a_report_that_cannot_be_saved_does_not_end_the_run(tmp_path):
    (tmp_path / "run.html").mkdir()
    callback = WatchCallback(save_to=tmp_path / "run.html")
    with pytest.warns(UserWarning, match="report was not saved"):
        trainer(callback).fit(Regression(), batches(), batches(1))
    assert steps(callback) == [0, 1, 2, 3]


def test_under_the_name_pytorch_lightning():
    methods = {name: vars(Regression)[name] for name in ("training_step", "configure_optimizers")}
    module, callback = (
        type("Same", (pytorch_lightning.LightningModule,), methods)(),
        WatchCallback(),
    )
    module.fc, module.outputs = nn.Linear(8, 4), []
    trainer(callback, pytorch_lightning.Trainer).fit(module, batches())
    assert steps(callback) == [0, 1, 2, 3]


def test_mistakes_show_before_training():
    with pytest.raises(TypeError, match="but found evry, optimizer"):
        WatchCallback(evry=2, optimizer=None)
    with pytest.raises(ValueError, match=r"ends in \.html"):
        WatchCallback(save_to="run.txt")
    with pytest.raises(hx.Error, match="training to have started"):
        WatchCallback().monitor.report()


class FailsOnOneRank(Regression):
    def __init__(self, rank):
        super().__init__()
        self.failing_rank = rank

    def training_step(self, batch):
        if self.global_step == 1 and self.global_rank == self.failing_rank:
            raise OSError("this rank alone")
        return super().training_step(batch)


def fail_as_under_torchrun(rank, folder):
    """There each rank runs `fit` itself, and so gets `on_exception`."""
    os.environ.update(LOCAL_RANK=str(rank))
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    saving = ModelCheckpoint(folder, "failed", save_on_exception=True)
    callbacks = [saving, WatchCallback()]
    fitting = trainer(
        None, devices=2, strategy="ddp", enable_checkpointing=True, callbacks=callbacks
    )
    # Lightning ends a save with a barrier, in which a lone rank would wait for the timeout.
    fitting.strategy.barrier = lambda name=None: name == "Trainer.save_checkpoint" and os._exit(0)
    try:
        fitting.fit(FailsOnOneRank(0), batches())
    finally:
        os._exit(0)


def run_two_ranks(folder):
    options = {"devices": 2, "strategy": "ddp_fork", "default_root_dir": folder}
    for epochs, path in ((1, None), (2, f"{folder}/checkpoints/epoch=0-step=2.ckpt")):
        callback = WatchCallback(save_to=f"{folder}/run.json")
        fitting = trainer(callback, enable_checkpointing=True, max_epochs=epochs, **options)
        fitting.fit(Regression(), batches(), batches(2), ckpt_path=path)
    callback = WatchCallback(save_to=f"{folder}/failed.json")
    with pytest.raises(torch.multiprocessing.ProcessRaisedException):
        trainer(callback, **options).fit(FailsOnOneRank(1), batches())
    if SAVES_ON_EXCEPTION:
        start = torch.multiprocessing.start_processes
        start(fail_as_under_torchrun, [folder], 2, start_method="fork")


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = f"from tests.integrations.test_lightning import *; run_two_ranks({str(folder)!r})"
    python("-c", script, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    return folder


def test_two_ranks_resume_and_count_each_row_once(two_ranks):
    saved = json.loads((two_ranks / "run.json").read_text())
    assert saved["ranks"] == 2
    assert saved["sites"][0]["history"]["count"] == [2 * 16 * 4] * 4


def test_a_forked_rank_that_fails_leaves_its_report(two_ranks):
    saved = json.loads((two_ranks / "failed.rank1.json").read_text())
    assert saved["sites"][0]["history"]["count"] == [16 * 4]


@pytest.mark.skipif(not SAVES_ON_EXCEPTION, reason="this Lightning lacks save_on_exception")
def test_a_rank_that_fails_alone_saves_its_checkpoint(two_ranks):
    states = torch.load(two_ranks / "failed.ckpt", weights_only=True)["callbacks"]
    with hx.watch(Regression()) as monitor:
        monitor.load_state_dict(states["WatchCallback"])
    assert monitor["fc"].count == 16 * 4
