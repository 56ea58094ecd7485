"""Real jobs with the faults that raise no error, their repaired twins, and healthy programs that look like them."""

import re

import pytest
import torch
from jobs import DLTRACE, Workspace
from numerics_cases import check_case, fault, run_cases

STALE, MODE, LOSS, RATE, IDLE = "stale-gradients", "wrong-mode", "wrong-loss", "learning-rate", "not-learning"
UNLOADED, RESUME, LEAK, DEBUG = "weights-not-loaded", "bad-resume", "validation-leak", "debug-mode"
FAULTS = {
    "never_cleared": fault(STALE, "not cleared", marker="piles-up", confidence="proven"),
    "loss_weights_never_cleared": fault(STALE, "not cleared"),
    "cleared_in_accumulation": fault(STALE, "Of the 4 backward passes"),
    "step_outside_the_loop": fault(STALE, "Of the 320 backward passes", "into the loop", marker="outside-the-loop"),
    "backward_forgotten": fault(IDLE, "no backward pass", marker="empty-step"),
    "cleared_before_the_step": fault(IDLE, "cleared before its step"),
    "never_steps": fault(IDLE, "never steps", marker="adam"),
    "one_class": fault(IDLE, "loss is always zero"),
    "detached_generator": fault(IDLE, "no gradients", marker="adam"),
    "scaler_skips_all": fault(IDLE, "GradScaler skips"),
    "scaler_skips_all_fused": fault(IDLE, "GradScaler skips"),
    "rounded_away": fault(IDLE, "bfloat16"),
    "stream_is_spent": fault(IDLE, "its last 3 epochs", "__iter__"),
    "less_than_a_batch": fault(IDLE, "any of its 3 epochs", "drop_last"),
    "every_label_is_ignored": fault("non-finite", "ignored (-100)"),
    "scale_is_held_too_high": fault(IDLE, "scaler.update()"),
    "loss_built_anew": fault("untrained-parameters", "leads to no parameter", "item()"),
    "left_in_eval": fault(MODE, "2 (Dropout)", "at first", marker="to-eval"),
    "compiled_and_left_in_eval": fault(MODE, "Sequential model", "2 (Dropout)", severity="warning"),
    "evaluated_first": fault(MODE, "for an evaluation"),
    "evaluated_first_without_a_loader": fault(MODE, "for an evaluation"),
    "pretrained_under_lightning": fault(MODE, "from_pretrained()", marker="pretrained"),
    "validated_in_training_mode": fault(MODE, "evaluated in training mode"),
    "head_is_not_put_in_eval": fault(MODE, "evaluated in training mode", "0 (Dropout)", severity="warning"),
    "scored_in_training_mode": fault(MODE, "evaluated in training mode", marker="scores"),
    "scored_by_batches_in_training_mode": fault(MODE, "evaluated in training mode"),
    "sigmoid_upsampled": fault(LOSS, "its own sigmoid"),
    "softmax_averaged": fault(LOSS, "its own softmax"),
    "softmax_twice": fault(LOSS, "its own softmax", confidence="proven"),
    "sigmoid_twice_under_lightning": fault(LOSS, "its own sigmoid", marker="second-loss"),
    "softmax_across_the_batch": fault(LOSS, "dim=1"),
    "scores_as_logarithms": fault(LOSS, "raw scores"),
    "divergence_of_probabilities": fault(LOSS, "KL divergence", marker="diverges"),
    "column_against_row": fault(LOSS, "[8, 1]", "[8, 8]"),
    "column_against_row_by_hand": fault(LOSS, "[8, 1]", marker="descends"),
    "cosine_by_batch": fault(RATE, "swings", marker="cosine"),
    "milestones_by_batch": fault(RATE, "each batch"),
    "cosine_after_a_warm_up_by_batch": fault(RATE, "swings"),
    "rate_is_zero": fault(RATE, "above zero"),
    "rate_mistyped": fault(RATE, "never been above 3e-14"),
    "cycles_die_away": fault(RATE, "as long as the run"),
    "halvings_by_batch": fault(RATE, "each batch"),
    "warm_up_by_epoch": fault(RATE, "once an epoch"),
    "schedule_ends_early": fault(RATE, "PolynomialLR"),
    "scheduler_never_stepped": fault(RATE, "never stepped"),
    "trainer_steps_a_schedule_of_epochs": fault(RATE, "swings"),
    "warm_up_never_ends": fault(RATE, "still warming up", severity="warning"),
    "trial_run_within_its_warm_up": fault(RATE, "still warming up", severity="info"),
    "trainer_saves_only_the_model": fault(RESUME, "from step 60", "save_only_model"),
    "whole_checkpoint_as_state": fault(UNLOADED, "model, optimizer, epoch"),
    "prefix_missing": fault(UNLOADED, "Add the prefix 'backbone.'", marker="unmatched", confidence="proven"),
    "no_key_passes_the_filter": fault(UNLOADED, "Remove the prefix 'module.'", marker="own-state"),
    "optimizer_made_again": fault(RESUME, "thrown away", marker="loads"),
    "optimizer_forgotten": fault(RESUME, "goes on saving"),
    "optimizer_forgotten_in_a_series": fault(RESUME, "goes on saving"),
    "evaluated_and_optimizer_forgotten": fault(RESUME, "goes on saving"),
    "initialised_after_loading": fault(RESUME, "other weights"),
    "rate_far_too_high": fault("diverged", "worse than guessing", "or clip gradients"),
    "rate_far_too_high_though_clipped": fault("diverged", "warm it up. Then"),
    "rate_jumps": fault("diverged", "from 0.01 to 10"),
    "validated_on_a_copy": fault(LEAK, "evaluation loader"),
    "validated_on_a_copy_and_tested": fault(LEAK, "during the training"),
    "validated_through_new_loaders": fault(LEAK),
    "samplers_overlap": fault(LEAK),
    "anomalies_left_on": fault(DEBUG, "anomaly detection", "stacks alone", marker="anomalies"),
}
HEALTHY = [
    *("cleared_through_data", "sharpness_aware", "trains_against_attacks", "merges_task_gradients", "second_order"),
    *("lightning_accumulates", "steps_later", "saliency_with_an_optimizer", "zero_loss_with_gradients"),
    *("large_enough_for_bfloat16", "dropout_off_by_choice", "frozen_statistics", "linear_probe"),
    *("monte_carlo_dropout", "monte_carlo_passes", "pairwise_losses", "softmax_router", "long_schedule_cut_short"),
    *("warm_up_then_cosine", "steep_decay_by_epoch", "tries_two_prefixes", "fine_tunes_with_a_new_head"),
    *("prunes_and_goes_on", "new_task", "scored_on_both", "held_out_without_a_loader", "few_distinct_samples"),
    *("sanity_check_shares_random_numbers", "anomalies_for_a_while", "dropout_off_without_eval"),
    *("cosine_of_one_epoch", "trains_after_a_search", "summed_over_growing_batches", "cross_validation"),
    *("fitted_on_all_in_the_end", "folds_test_their_best", "folds_restore_their_best", "folds_reset_one_model"),
    *("folds_begin_pretrained", "learns_from_its_last_generation", "dropout_off_by_choice_and_evaluated"),
    *("as_many_quantiles_as_samples", "sorted_by_scale", "softmax_both_ways", "stream_is_read_to_its_end"),
    *("second_stage", "harder_task_in_later_epochs", "scored_in_eval_mode", "scored_at_every_step"),
    *("scored_on_the_last_batch", "monte_carlo_mean", "monte_carlo_losses", "monte_carlo_copies", "spike_rates"),
    *("old_log_probabilities", "samples_and_exports", "accumulates_a_whole_epoch", "clips_each_sample"),
    *("measures_importance_between_tasks", "estimates_its_gradients", "plots_its_schedule", "renames_the_keys"),
    *("copies_one_layer_in_place", "edits_the_student_beside_a_teacher", "samplers_split"),
    *("averages_checkpoints_in_place", "lightning_finds_a_rate", "trainer_resumes_whole", "gate_beside_the_scores"),
    *("trainer_fine_tunes_with_plain_sgd", "small_rate_after_a_search", "compiled_and_evaluated"),
    *("head_is_put_in_eval_too", "monte_carlo_head", "divergence_of_logarithms", "expected_cost_by_hand"),
]
REPORTS = {
    "evaluated_during_training": fault(MODE, marker="goes-to-eval"),
    "evaluator_keeps_dropout": fault(MODE, marker="validates-with-dropout"),
    "accelerate_clears_first": fault(STALE, marker="accumulates"),
    "discriminator_never_cleared": fault(STALE, marker="critic-backward"),
    "one_cycle_by_epoch": fault(RATE, marker="one-cycle"),
    "schedule_in_a_single_epoch": fault(RATE, marker="single-cycle"),
    "optimizer_never_saved": fault(RESUME, marker="loads-parts"),
    "only_the_optimizer_resumes": fault(RESUME, marker="loads-optimizer"),
    "sigmoid_in_model_and_loss": fault(LOSS, marker="second-sigmoid"),
    "critic_against_a_column": fault(LOSS),
    "trains_on_the_whole_dataset": fault(LEAK, marker="split-loaders"),
    "compiled_prefix": fault(UNLOADED, marker="filters"),
    "dead_critic": fault(IDLE, "2 of its 8", marker="agents-optimizer", severity="info"),
    "restoration_blows_up": fault("diverged", marker="restores"),
    "lightning_detects_anomalies": fault(DEBUG, marker="fits"),
}
TWINS = [f"{name}_fixed" for name in REPORTS]
FAMILIES = ["language_model", "lora", "gan", "diffusion", "contrastive", "reinforcement", "graph", "sweep", "resume"]
SEEDED = [f"{family}@{seed}" for family in (*FAMILIES, "distillation") for seed in range(3)]
QUICK = ["never_cleared", "cleared_through_data", "never_steps", "left_in_eval", "softmax_twice", "cosine_by_batch"]
QUICK += ["prefix_missing", "optimizer_made_again", "rate_jumps", "validated_on_a_copy", "anomalies_left_on"]
REST = [name for name in (*FAULTS, *HEALTHY) if name not in QUICK]
ON_A_GPU = [
    "never_cleared",
    "cleared_in_accumulation",
    "cleared_through_data",
    "cleared_before_the_step",
    "never_steps",
]
ON_A_GPU += ["scaler_skips_all_fused", "rounded_away", "large_enough_for_bfloat16", "initialised_after_loading"]
ON_A_GPU += ["fine_tunes_with_a_new_head", "left_in_eval", "launches_block"]
ON_A_GPU += ["step_outside_the_loop", "accumulates_a_whole_epoch", "clips_each_sample", "backward_forgotten"]
ON_A_GPU += ["no_key_passes_the_filter", "copies_one_layer_in_place", "scored_in_training_mode", "monte_carlo_losses"]
ON_A_GPU += ["head_is_not_put_in_eval", "monte_carlo_head", "optimizer_made_again"]
FRAMEWORKS = "lightning transformers.trainer transformers.models.bert.modeling_bert"
needs_new_torch = pytest.mark.skipif(torch.__version__ < "2.8", reason="older graphs give no shapes")


def diagnosed(names, **env):
    @pytest.fixture(scope="module")
    def cases(tmp_path_factory):
        if "IMPORTS" in env:
            list(map(pytest.importorskip, ("lightning", "transformers", "accelerate")))
        space = Workspace(tmp_path_factory.mktemp("cases"))
        yield run_cases(space, names, **env)
        space.close()

    return cases


quick, on_a_gpu = diagnosed(QUICK), diagnosed(ON_A_GPU, DEVICE="cuda")
rest, reports, families = (diagnosed(names, IMPORTS=FRAMEWORKS) for names in (REST, [*REPORTS, *TWINS], SEEDED))


def check(diagnosis, expected):
    assert [trainer.status for trainer in diagnosis.run.trainers] == [0]
    check_case(diagnosis, expected)


@pytest.mark.parametrize("name", QUICK)
def test_a_case_of_each_kind(quick, name):
    check(quick[name], FAULTS.get(name))


@pytest.mark.slow
@needs_new_torch
@pytest.mark.parametrize("name", REST)
def test_variants_and_look_alikes(rest, name):
    check(rest[name], FAULTS.get(name))


@pytest.mark.slow
@needs_new_torch
@pytest.mark.parametrize("name", [*REPORTS, *TWINS])
def test_public_reports_and_their_repairs(reports, name):
    check(reports[name], REPORTS.get(name))


@pytest.mark.slow
@needs_new_torch
@pytest.mark.parametrize("name", SEEDED)
def test_healthy_families(families, name):
    failure = families[name].run.trainers[0].uncaught
    if name.startswith("lora") and failure and "OSError" in failure.types:
        pytest.skip("needs to download a pretrained model")
    check(families[name], None)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_case_on_a_gpu(on_a_gpu, name):
    check(on_a_gpu[name], (FAULTS | {"launches_block": fault(DEBUG, "CUDA_LAUNCH_BLOCKING")}).get(name))


@pytest.mark.slow
def test_a_fault_is_printed_while_the_job_runs(workspace):
    script = workspace.script("""
        import sys, torch
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        for step in range(30):
            model(torch.rand(8)).square().backward()
            optimizer.step()
        sys.stdin.read()
    """)
    job = workspace.start([*DLTRACE, script], stdin=-1)
    heading, finding = [job.stderr.readline() for _ in range(3)][1:]
    assert "has been going" in heading and re.match(r"warning .*\[stale-gradients, proven\]", finding)
    job.communicate("")
