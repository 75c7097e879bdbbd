"""The quick part of `python -m benchmarks findings`, with one seed."""

import pytest

import pyhookext as hx
from benchmarks.scorecard import loops, planted, sound, transferred
from tests.support import need_transformers_5

# docs/findings.md names them.
MISSED = ("nan_loss_finite_gradients", "softmax_before_cross_entropy")
FAULTS = {each.name: each for each in planted.CASES if each.name not in MISSED}
SOUND = {each.name: each for each in (*sound.CASES, *loops.CASES)}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_alike_by_a_monitor_its_report_and_its_log(name, tmp_path):
    report = FAULTS[name].run(0, log=tmp_path / "log")
    assert FAULTS[name].mistake(report) is None
    report.save(tmp_path / "report.json")
    assert hx.open_run(tmp_path / "report.json").findings == report.findings
    logged = hx.open_run(tmp_path / "log").findings
    assert list(map(str, logged)) == list(map(str, report.findings))


@pytest.mark.parametrize(
    "name",
    [
        "lr_too_high_adam",
        "layer_left_out_of_optimizer",
        "detach_by_mistake",
        "detach_from_step_20",
        "forgotten_zero_grad",
        "bf16_updates_round_to_nothing",
        "left_in_eval_mode",
        "lr_stuck_at_zero",
        "one_nan_sample",
        "router_collapse",
    ],
)
def test_faults_that_need_no_recorded_step(name):
    assert FAULTS[name].mistake(FAULTS[name].run(1, every=50)) is None


def test_faults_in_other_architectures():
    cases = {each.name: each for each in transferred.cases()}
    for name in ("bf16 in gpt2", "lr_zero in lora", "growing in cnn", "eval_mode in lstm"):
        assert cases[name].mistake(cases[name].run(0)) is None, name


@pytest.mark.parametrize(
    "name",
    [
        "mixtral",
        "lora_first_step",
        "zero_init_residual",
        "layer_scale",
        "warm_up_from_zero",
        "converged_classifier",
        "harmless_infinite_gradient",
        "accumulation_into_zeroed_gradients",
        "zeroed_by_hand_after_the_forward_pass",
        "scaler_that_the_monitor_is_not_given",
        "fused_optimizer_under_a_scaler",
        "validation_between_epochs",
        "gradual_unfreezing",
        "frozen_backbone_in_eval_mode",
        "frozen_batch_norm",
        "teacher_as_a_moving_average",
        "adversarial_pair",
        "one_optimizer_for_matrices_and_one_for_the_rest",
        "lbfgs",
        "sparse_embeddings",
        "large_targets",
        "logits_before_a_sigmoid",
    ],
)
def test_a_sound_run_raises_no_alarm(name):
    if name == "mixtral":  # With Transformers 4, an expert of this run does get no more tokens.
        need_transformers_5()
    assert SOUND[name].mistake(SOUND[name].run(0)) is None
