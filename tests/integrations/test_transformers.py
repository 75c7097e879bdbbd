import json
import shutil

import pytest
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

import pyhookext as hx
from pyhookext.integrations.transformers import WatchCallback
from tests.reference import assert_stats
from tests.support import hook_count

pytestmark = pytest.mark.slow


class Regression(nn.Module):
    def __init__(self, half=False):
        super().__init__()
        self.fc, self.outputs, self.in_fp16 = nn.Linear(8, 4), [], half

    def forward(self, x, labels):
        with torch.autocast("cpu", torch.float16, enabled=self.in_fp16):
            output = self.fc(x)
        if self.training:
            self.outputs.append(output)
        return {"loss": output.float().square().mean()}


def trainer(model, callback, folder, **options):
    data = [{"x": x, "labels": 0} for x in torch.randn(64, 8)]
    defaults = {"max_steps": 4, "save_steps": 2, "use_cpu": True, "disable_tqdm": True}
    args = TrainingArguments(folder, report_to=[], **{**defaults, **options})
    return Trainer(model, args, train_dataset=data, eval_dataset=data[:8], callbacks=[callback])


def steps(callback):
    return callback.monitor.history("fc")["step"].tolist()


def test_accumulation_counts_as_one_step_and_evaluation_not_at_all(tmp_path):
    model, sent = Regression(), {}
    ats = ("output", "param_grad")
    callback = WatchCallback(at=ats, to=sent.__setitem__, save_to=tmp_path / "run.json")
    evaluating = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True}
    trainer(model, callback, tmp_path, gradient_accumulation_steps=2, **evaluating).train()
    assert steps(callback) == list(sent) == [0, 1, 2, 3]
    assert_stats(callback.monitor["fc"], *model.outputs)
    assert_stats(sent[1]["fc", "output"], *model.outputs[2:4])
    # The mean over 16 rows of 4 outputs.
    bias_gradient = torch.cat(model.outputs[2:4]).sum(0) / 32
    assert sent[1]["fc.bias", "param_grad"].l2 == pytest.approx(bias_gradient.norm().item(), 1e-4)
    assert hook_count(model) == 0
    assert json.loads((tmp_path / "run.json").read_text())["steps"] == 4


@pytest.mark.parametrize("error", [FloatingPointError, OSError, KeyboardInterrupt])
def test_a_run_that_raises_leaves_its_report_and_no_hooks(tmp_path, error):
    def fail_in_step_2(_, inputs):
        if len(model.outputs) < 2:
            return inputs
        if error is FloatingPointError:
            return inputs[0] * torch.nan
        raise error

    model, callback = Regression(), WatchCallback(on_nonfinite="raise", save_to=tmp_path / "a.json")
    with model.fc.register_forward_pre_hook(fail_in_step_2), pytest.raises(error):
        trainer(model, callback, tmp_path).train()
    assert hook_count(model) == 0
    assert json.loads((tmp_path / "a.json").read_text())["sites"][0]["count"] == 32 * len(
        model.outputs
    )


@pytest.fixture
def earlier(tmp_path):
    model = Regression()
    trainer(model, WatchCallback(log=tmp_path / "log"), tmp_path).train()
    return model


@pytest.mark.parametrize("elsewhere", [False, True])
def test_resuming(tmp_path, earlier, elsewhere):
    model, checkpoint = Regression(), str(tmp_path / "checkpoint-2")
    callback = WatchCallback(log=tmp_path / "log", on_spike="warn", explain=True)
    options = {"restore_callback_states_from_checkpoint": True}
    if elsewhere:
        checkpoint = options["resume_from_checkpoint"] = shutil.move(checkpoint, f"{tmp_path}/kept")
    trainer(model, callback, tmp_path, **options).train(checkpoint)
    for source in (callback.monitor, hx.open_run(tmp_path / "log")):
        assert source.history("fc")["step"].tolist() == [0, 1, 2, 3]
        assert_stats(source["fc"], *earlier.outputs[:2], *model.outputs)


def test_resuming_from_a_damaged_or_missing_state(tmp_path, earlier):
    callback, file = WatchCallback(), tmp_path / "checkpoint-2" / "pyhookext_monitor.pt"
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ValueError, match="Delete it to resume"):
        trainer(Regression(), callback, tmp_path).train(str(file.parent))
    file.unlink()
    with pytest.warns(UserWarning, match="starts empty at step 2"):
        trainer(Regression(), callback, tmp_path).train(str(file.parent))
    assert steps(callback) == [2, 3]


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_scalers_gradients_are_unscaled_and_its_skipped_steps_counted(tmp_path, optim):
    model, callback = Regression(half=True), WatchCallback(on_nonfinite="raise")
    training = trainer(model, callback, tmp_path, optim=optim, max_grad_norm=0)
    # Accelerate makes a scaler only for an accelerator, so it gets the CPU's here.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-30)
    training.accelerator.scaler = scaler
    training.train()
    history = callback.monitor.history("fc", "grad_output")
    assert (history["posinf"] > 0).tolist() == [True, False, False, False]
    expected = [(each.float() / 16).norm().item() for each in model.outputs[1:]]
    assert history["l2"][1:].tolist() == pytest.approx(expected, rel=1e-2)
