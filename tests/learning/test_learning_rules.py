"""The rules for silent faults and the views of learning, on built timelines."""

import io
import json
import math

import pytest
from timelines import Job, user

from dltrace.diagnosis.compare import compare
from dltrace.diagnosis.verdict import diagnose
from dltrace.exporters import history, json_report, lanes, terminal
from dltrace.exporters.comparison import print_comparison
from dltrace.exporters.html.page import write_page
from dltrace.exporters.run_summary import summarise
from dltrace.journal import events
from dltrace.timeline.linking import load_run

SITE = user(7)
ROUND = {"backward_site": SITE, "step_site": SITE, "updates": 5000, "passes": 2}
DELAYED = events.Schedule("LambdaLR", SITE, 5000, 0, 0.0)


def diagnosed(job):
    return diagnose(load_run([job.folder.parent]))


def verdicts(job, kind):
    diagnosis = diagnosed(job)
    assert diagnosis.failed_checks == []
    return [
        (found.severity, " ".join([found.summary, *found.evidence]))
        for found in diagnosis.findings
        if found.kind == kind
    ]


def severity(job, kind):
    return next((severity for severity, _ in verdicts(job, kind)), None)


def trained(folder, losses, rate=lambda step: 0.1, classes=0, has_rivals=False):
    folder.mkdir(exist_ok=True)
    job = Job(folder)
    trainer = job.trainer().emit(events.Objective, 0, SITE, classes, has_rivals)
    for step, loss in enumerate(losses):
        trainer.emit(events.LearningRate, rate(step)).emit(events.Loss, loss)
    return job, trainer.set(backwards=len(losses)).exits(0)


FALLING = [2.3 * 0.98**step + 0.1 for step in range(200)]


@pytest.mark.parametrize(
    ("losses", "options", "expected"),
    [
        (FALLING + [600.0] * 100, {"classes": 10}, "warning"),
        (FALLING + [600.0] * 100, {"classes": 10, "has_rivals": True}, None),
        (FALLING + [600.0] * 100, {}, "info"),
        (FALLING + [600.0] * 30, {"classes": 10}, None),
        (FALLING + [600.0] * 100 + FALLING[100:], {"classes": 10}, None),
        (FALLING + [2.0] * 100, {"rate": lambda step: 0.1 if step < 199 else 5}, "warning"),
        (FALLING + [2.0] * 100, {"rate": lambda step: 0.1 / (1 + step % 199)}, None),  # a warm restart
        ([1.0] + [5000.0] * 100, {}, "warning"),
        ([2.3] + [80000.0] * 100 + [3.0] * 100, {"classes": 10}, "warning"),
        ([2.3] + [80000.0] * 100 + [0.5] * 100, {"classes": 10}, None),
        ([1e-5] * 5 + [30.0] * 100, {}, None),  # a value function after its first reward
        ([-float(step) for step in range(300)], {}, None),
    ],
)
def test_a_rise_is_a_warning_only_with_a_reason(tmp_path, losses, options, expected):
    assert severity(trained(tmp_path, losses, **options)[0], "diverged") == expected


def test_a_rise_is_dated_by_its_beginning_and_not_by_a_later_dip(tmp_path):
    job, _ = trained(tmp_path, FALLING + [600.0] * 100 + [0.2] * 10 + [600.0] * 100, classes=10)
    assert "backward pass 201 on" in verdicts(job, "diverged")[0][1]


@pytest.mark.parametrize(
    ("name", "position", "length", "low_since", "has_ended", "expected"),
    [
        ("CosineAnnealingLR", 1000, 10, None, False, "warning"),
        ("CosineAnnealingLR", 1000, 600, None, False, "info"),
        ("CosineAnnealingLR", 1000, 1000, 980, True, None),
        ("CosineAnnealingWarmRestarts", 1000, 0, None, True, None),
        ("OneCycleLR", 10, 1000, None, True, "warning"),
        ("OneCycleLR", 10, 1000, None, False, None),  # it may yet run for a thousand epochs
        ("StepLR", 1000, 0, 30, False, "warning"),
        ("StepLR", 10, 0, 700, True, None),
        ("LambdaLR", 0, 1000, None, True, "warning"),
    ],
)
def test_schedules(tmp_path, name, position, length, low_since, has_ended, expected):
    job, schedule = Job(tmp_path), events.Schedule(name, SITE, position, length, 0.1)
    course = {"updates": 1000, "rate": 1e-9 if low_since else 0.1, "peak": 0.1, "base": 0.1, "low_since": low_since}
    trainer = job.trainer().emit(events.RateCourse, 1, "SGD", SITE, **course, schedules=[schedule])
    if has_ended:
        trainer.exits(0)
    assert severity(job, "learning-rate") == expected


@pytest.mark.parametrize(
    ("loads", "expected"),
    [
        ([(0, 100, 100)], "warning"),
        ([(2, 98, 98)], "warning"),
        ([(98, 2, 2)], None),  # a new head
        ([(4, 96, 0)], None),  # adapters
        ([(10, 0, 500)], None),  # one part of a large checkpoint
        ([(0, 100, 100), (100, 0, 0)], None),
        ([(0, 10, 100), (60, 0, 40)], "info"),  # offered to two models
    ],
)
def test_keys(tmp_path, loads, expected):
    trainer = (job := Job(tmp_path)).trainer()
    for counts in loads:
        trainer.emit(events.KeysMatched, "Net", SITE, *counts, ["a"], ["b"])
    assert severity(job, "weights-not-loaded") == expected


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"lacks_state": True, "was_saved": True}, "info"),
        ({"lacks_state": True, "was_saved": True, "was_replaced": True}, "warning"),
        ({"lacks_state": True}, None),
        ({"lacks_state": True, "was_replaced": True, "was_evaluated": True}, None),  # the next fold
        ({"is_restored": True, "distance": 0.004, "likeness": 1.0}, None),  # cast to bfloat16
        ({"is_restored": True, "distance": 1.4, "likeness": 0.1}, "warning"),
        ({"distance": 0.5, "likeness": 0.99}, None),  # shrunk on purpose
    ],
)
def test_resumes(tmp_path, facts, expected):
    (job := Job(tmp_path)).trainer().emit(events.Resume, 1, "Adam", SITE, SITE, **facts)
    assert severity(job, "bad-resume") == expected


@pytest.mark.parametrize(
    ("passes", "has_ended", "expected"),
    [([200], False, "info"), ([200], True, "warning"), ([2000], False, "warning"), ([2000, 0], True, None)],
)
def test_an_idle_optimizer_may_be_waiting_for_its_stage(tmp_path, passes, has_ended, expected):
    trainer = (job := Job(tmp_path)).trainer()
    for count in passes:
        trainer.emit(events.IdleOptimizer, 1, "Adam", SITE, SITE, count)
    if has_ended:
        trainer.exits(0)
    assert severity(job, "not-learning") == expected


@pytest.mark.parametrize(("has_ended", "expected"), [(False, "info"), (True, "warning")])
@pytest.mark.parametrize(
    ("kind", "event", "fields"),
    [
        ("not-learning", events.IdleOptimizer, {"passes": 5000}),
        ("not-learning", events.GradientUse, {"fate": events.ZERO, "has_learned": False} | ROUND),
        ("learning-rate", events.RateCourse, {"updates": 5000, "low_since": 1, "schedules": [DELAYED]}),
    ],
)
def test_a_discriminator_may_join_in_late(tmp_path, kind, event, fields, has_ended, expected):
    trainer = (job := Job(tmp_path)).trainer().emit(events.GradientUse, 1, "Adam", SITE, **ROUND)
    trainer.emit(event, 2, "Adam", SITE, **fields)
    if has_ended:
        trainer.exits(0)
    assert severity(job, kind) == expected


@pytest.mark.parametrize(
    ("kind", "event", "fields", "expected"),
    [
        ("stale-gradients", events.GradientUse, (1, "SGD", SITE, SITE, SITE, 9, 1, events.KEPT), "warning"),
        ("stale-gradients", events.GradientUse, (1, "SGD", SITE, SITE, SITE, 9, 4, events.USED), None),
        ("wrong-mode", events.TrainedInEval, ("Net", ["drop"], 1, True, "", 1.0, SITE, SITE), "warning"),
        ("wrong-mode", events.TrainedInEval, ("Net", ["drop"], 1, False, "", 1.0, SITE, SITE), "info"),
        ("wrong-loss", events.LossFlaw, ("softmax", "softmax", SITE, SITE), "warning"),
        ("not-learning", events.LossScale, (0.0, 200, SITE), "warning"),
        ("not-learning", events.LossScale, (0.5, 200, SITE), None),
        ("debug-mode", events.DebugMode, ("CUDA_LAUNCH_BLOCKING=1", 700.0, 40), "warning"),
        ("debug-mode", events.DebugMode, ("CUDA_LAUNCH_BLOCKING=1", 7.0, 40), "info"),
    ],
)
def test_single_facts(tmp_path, kind, event, fields, expected):
    (job := Job(tmp_path)).trainer().emit(event, *fields)
    assert severity(job, kind) == expected


def test_each_view_gives_the_course_and_the_page_says_what_was_checked(tmp_path):
    diagnosis = diagnosed(
        trained(tmp_path, [4.0] + [2.0] * 99 + [1.0] * 100, lambda step: 0.1 if step < 50 else 0.01)[0]
    )
    terminal.print_report(diagnosis, text := io.StringIO())
    assert (
        "loss  4 at first, then 2, 2, 1, 1, 1 (lowest 1)\n  rate  0.1 at first, 0.1 at most, 0.01 at last"
        in text.getvalue()
    )
    learned = json_report.report(diagnosis)["learning"]
    assert (learned["loss"]["last"], learned["learning_rate"]) == (1, {"first": 0.1, "highest": 0.1, "last": 0.01})
    assert "4 -> 1  0.01" in list(history.run_lines([summarise(diagnosis)]))[1]
    diagnosis.findings.clear()
    write_page(diagnosis, lanes.tops(diagnosis.run), page := io.BytesIO())
    assert b"checked crashes, hangs, whether the loss stayed finite and the last operations" in page.getvalue()


def test_a_loss_that_is_not_finite_is_null_in_json(tmp_path):
    learned = json_report.report(diagnosed(trained(tmp_path, [math.nan] * 30)[0]))["learning"]
    assert json.loads(json.dumps(learned, allow_nan=False))["loss"]["lowest"] is None


def compared(one, other):
    print_comparison(compare(diagnosed(one), diagnosed(other)), text := io.StringIO())
    return text.getvalue()


def test_compare_says_where_the_losses_part_and_that_the_rate_differed(tmp_path):
    one, _ = trained(tmp_path / "a", FALLING)
    other, _ = trained(tmp_path / "b", FALLING[:50] + [9.0] * 150, lambda step: 0.1 if step < 49 else 0.3)
    assert (
        "part at step 50: " in (text := compared(one, other)) and "rate differs at step 49: 0.1 in A, and 0.3" in text
    )
    assert "same in steps 0 to 199" in compared(one, one)


@pytest.mark.slow
def test_compare_names_the_epoch_whose_samples_differed(workspace):
    script = workspace.script("""
        import os, torch
        torch.manual_seed(0)
        model, loader = torch.nn.Linear(4, 1), torch.utils.data.DataLoader(torch.rand(320, 4), 4, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for epoch in range(3):
            torch.manual_seed(int(os.environ["SEED"]) * (epoch == 2))
            for batch in loader:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
    """)
    for seed in "12":
        workspace.dltrace("--dir", seed, script, env={"SEED": seed})
    text = workspace.dltrace("compare", "1", "2").stdout
    assert "part at step 160: " in text and "The samples differ, from batch 0 of epoch 2 on." in text
    print(text, workspace.dltrace("report", "1").stdout, workspace.dltrace("runs", "--dir", "1").stdout)


@pytest.mark.parametrize(
    ("updates", "backwards", "has_ended", "expected"),
    [
        (100, 0, True, "warning"),
        (100, 0, False, "info"),
        (1000, 0, False, "warning"),
        (10, 0, True, None),
        (5000, 1, True, None),  # it ran through the batches that a checkpoint had seen
    ],
)
def test_steps_with_no_backward_pass(tmp_path, updates, backwards, has_ended, expected):
    job = Job(tmp_path)
    trainer = job.trainer().emit(events.NoBackward, "Adam", SITE, SITE).set(updates=updates, backwards=backwards)
    if has_ended:
        trainer.exits(0)
    assert severity(job, "not-learning") == expected


@pytest.mark.parametrize(("lines", "expected"), [([7, 7], "warning"), ([7, 9, 9], "warning"), ([7, 9], None)])
def test_a_score_in_training_mode_with_no_loader_must_repeat(tmp_path, lines, expected):
    job = Job(tmp_path)
    trainer = job.trainer()
    for line in lines:
        trainer.emit(events.EvaluatedInTraining, 0, "Net", ["drop (Dropout)"], 1, user(line), 64, 4)
    assert severity(job, "wrong-mode") == expected
