"""What each case of scripts/ must give, and the running of many cases in one job."""

import json
from typing import NamedTuple

from jobs import TESTS, line_of
from timelines import said

from dltrace.diagnosis.verdict import diagnose
from dltrace.journal.events import ProbeOff
from dltrace.timeline.run import Run

FOLDER = TESTS / "learning/scripts"


class Fault(NamedTuple):
    kind: str
    mentions: list
    fields: dict
    marker: str | None


def fault(kind, *mentions, marker=None, **fields):
    return Fault(kind, mentions, fields, marker)


NAN, UNTRAINED, DRIFT = "non-finite", "untrained-parameters", "replica-drift"
FAULTS = {
    "nan_loss": fault(NAN, "loss became NaN", "not been climbing", batch=20, marker="backward", confidence="proven"),
    "nan_gradient": fault(NAN, "weights stopped", "--inspect 19-21", batch=20),
    "nan_norm": fault(NAN, "gradient norm became NaN", batch=20),
    "nan_climbing": fault(NAN, "had been climbing", "lower the learning rate", confidence="proven"),
    "nan_batch": fault(NAN, "batch itself held", "84, 85, 86 and 87", batch=20, sample=85, blame="data"),
    "nan_by_hand": fault(NAN, "loss became NaN", batch=20),
    "nan_accumulated": fault(NAN, "loss became NaN", batch=2),
    "nan_unseen": fault(NAN, "weights stopped", batch=None),
    "nan_skipped_forever": fault(NAN, "has not been finite since", batch=20),
    "nan_raises": fault(NAN, "variable loss", "ValueError", batch=20, sample=81, severity="error"),
    "nan_exits": fault(NAN, "variable loss", "called exit", batch=20, sample=81, severity="error"),
    "nan_breaks_sampling": fault(NAN, "loss became NaN", "ValueError", batch=20, severity="error"),
    "nan_passes": fault(NAN, "finite again", batch=20, severity="info"),
    "nan_then_other_error": fault("exception", "FileNotFoundError"),
    "head_replaced": fault(UNTRAINED, "2.weight and 2.bias of Sequential", "holds 2 parameters", marker="optimizer"),
    "head_added": fault(UNTRAINED, "head.weight", marker="optimizer"),
    "head_replaced_late": fault(UNTRAINED, "2.weight"),
    "model_rebuilt": fault(UNTRAINED, "holds 4 parameters", "nothing is trained", confidence="proven"),
    "layers_in_a_list": fault(UNTRAINED, "weight and bias of Linear"),
    "layers_in_an_attribute": fault(UNTRAINED, "model.blocks[0].weight", "nn.ModuleList"),
    "seeded_in_each_epoch": fault("same-order", "although it shuffles"),
    "epoch_never_set": fault("same-order", "set_epoch", "3 training epochs", marker="iterates"),
    "epoch_constant": fault("same-order", "stayed 7"),
    "sampler_made_anew": fault("same-order"),
    "transform_replaced": fault("stale-dataset", "Augmented.transform", "epoch 2", marker="iterates"),
    "transform_tuned": fault("stale-dataset", "Augmented.transform.factor", "persistent_workers"),
    "list_shuffled": fault("stale-dataset", "Subset.dataset.chosen"),
    "global_changed": fault("stale-dataset", "NOISE"),
    "stream_epoch": fault("stale-dataset", "Stream.epoch"),
    "ranks_one_nan": fault(NAN, "reached the others", rank=1, batch=20, sample=81),
    "ranks_fsdp_nan": fault(NAN, rank=1, batch=20),
    "ranks_bypass": fault(DRIFT, "model.module", "averaged no gradients", marker="wraps", rank=None),
    "ranks_bypass_one_of_two": fault(DRIFT, "model.module", "averaged no gradients"),
    "ranks_bypass_at_times": fault(DRIFT, "model.module", "in only"),
    "ranks_one_steps": fault(DRIFT, "optimizer.step() on every rank", rank=1),
    "ranks_own_rates": fault(DRIFT, "0.01 on rank 0, and 0.02 on rank 1"),
    "ranks_one_clips": fault(DRIFT, "clipping"),
    "ranks_never_sync": fault(DRIFT, "no_sync"),
    "ranks_never_wrapped": fault(DRIFT, "Wrap the model", confidence="likely"),
    "ranks_fsdp_schedule_restarts": fault("bad-resume", "starts again"),
    "ranks_softmax_with_unused_parameters": fault("wrong-loss", "its own softmax"),
    "ranks_sharded_too_late": fault(UNTRAINED, "no gradient", marker="optimizer"),
}
HEALTHY = [
    *("skips_bad_steps", "zeroes_bad_gradients", "scaler_overflows", "masks", "rolls_back", "searches_for_a_rate"),
    *("frozen", "adversarial", "teacher", "averaged_teacher", "master_weights", "partly_by_hand"),
    *("optimizer_made_later", "optimizes_an_input", "attacks_another_model"),
    *("epoch_set", "seeded_by_epoch", "not_shuffled", "one_epoch", "seeded_for_other_rows"),
    *("workers_restart", "shared_values", "caches_and_counters", "never_read"),
    *("ranks_accumulate", "ranks_local_sgd", "ranks_join", "ranks_zero", "ranks_fsdp", "ranks_tensor_parallel"),
    *("ranks_average_by_hand", "ranks_fsdp_resumes"),
]
_ABOUT_SPEED = ("input-bound", "straggler", "slowdown", "cpu-contention", "host-sync", "launch-bound")


def run_cases(workspace, names, **env):
    """Each case's diagnosis, as if its processes had been the whole job."""
    result = workspace.dltrace(FOLDER / "run_cases.py", *names, env=env)
    assert result.returncode == 0, result.stderr
    whole, found = workspace.timeline(), {}
    for name, pids in json.loads(result.stdout.splitlines()[-1]).items():
        run = Run(whole.nodes)
        run.trainers = [process for pid in pids for process in whole.processes if process.pid == pid]
        run.outcome = "failed" if any(trainer.status for trainer in run.trainers) else "ok"
        found[name] = diagnose(run)
    return found


def check_case(diagnosis, expected):
    """`expected` is None for a healthy case."""
    problems = [found for found in diagnosis.findings if found.severity != "info" and found.kind not in _ABOUT_SPEED]
    trainers = diagnosis.run.trainers
    assert trainers and diagnosis.failed_checks == []
    assert [event for trainer in trainers for event in trainer.events(ProbeOff)] == []
    if expected is None:
        assert list(map(said, problems)) == []
        return
    if expected.fields.get("severity") == "info":
        problems += [found for found in diagnosis.findings if found.kind == expected.kind]
    found = next(iter(problems), None)
    assert found and found.kind == expected.kind, found and said(found)
    assert {field: getattr(found, field) for field in expected.fields} == expected.fields, said(found)
    assert [mention for mention in expected.mentions if mention not in said(found)] == [], said(found)
    if expected.marker:
        marked = [script for script in FOLDER.rglob("*.py") if f"# {expected.marker}\n" in script.read_text()]
        lines = {(str(script), line_of(script, expected.marker)) for script in marked}
        assert lines & {(place.file, place.line) for place in found.places}, found.places
