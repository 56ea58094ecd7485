"""The probes, by the names that `--without` takes. A new one is a file in the agent and a line here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Entry(NamedTuple):
    module: str  # within dltrace.agent
    kind: str  # its class
    records: str  # as a gap in the report calls it


# In the order in which they hear of things. `compiler` is last, so that all the others hear from it.
PROBES = {
    "faults": Entry("processes.faults", "Faults", "stacks at fatal signals"),
    "exits": Entry("processes.exits", "Exits", "exits and uncaught errors"),
    "forks": Entry("processes.forks", "Forks", "forks, signals and children's statuses"),
    "loaders": Entry("loading.loaders", "Loaders", "loaders and their batches"),
    "samples": Entry("loading.samples", "Samples", "the sample in flight"),
    "workers": Entry("loading.workers", "Workers", "workers' lives"),
    "garbage": Entry("processes.garbage", "Garbage", "inherited garbage"),
    "first-batches": Entry("loading.first_batches", "FirstBatches", "the audits of first batches"),
    "recent-batches": Entry("loading.recent_batches", "RecentBatches", "the last batches' shapes and values"),
    "sampler-order": Entry("loading.sampler_order", "SamplerOrder", "the order of samples"),
    "stale-datasets": Entry("loading.stale_datasets", "StaleDatasets", "changes to datasets"),
    "read-ahead": Entry("steps.read_ahead", "ReadAhead", "frameworks' reading ahead"),
    "frameworks": Entry("steps.frameworks", "Frameworks", "frameworks' own counts"),
    "ray": Entry("processes.ray_train", "RayTrain", "Ray Train's errors"),
    "passes": Entry("steps.passes", "Passes", "backward passes"),
    "optimizers": Entry("steps.optimizers", "Optimizers", "optimizer steps"),
    "models": Entry("steps.models", "Models", "the calls of models"),
    "cuda-graphs": Entry("gpu.cuda_graphs", "CudaGraphs", "CUDA graphs"),
    "collectives": Entry("ranks.collectives", "Collectives", "collectives"),
    "functional-collectives": Entry("ranks.functional_collectives", "FunctionalCollectives", "functional collectives"),
    "joining": Entry("ranks.joining", "Joining", "the joining of process groups"),
    "ddp": Entry("ranks.ddp", "Reduction", "gradient reduction"),
    "replicas": Entry("ranks.replicas", "Replicas", "replicas' weights"),
    "model-inputs": Entry("ranks.model_inputs", "ModelInputs", "what reaches each rank's model"),
    "step-costs": Entry("ranks.step_costs", "StepCosts", "each rank's step costs"),
    "metrics": Entry("ranks.metrics", "Metrics", "metrics"),
    "framework-calls": Entry("ranks.framework_calls", "FrameworkCalls", "the lines behind frameworks' collectives"),
    "cuda-memory": Entry("gpu.cuda_memory", "CudaMemory", "CUDA memory"),
    "device-time": Entry("gpu.device_time", "DeviceTime", "GPU time"),
    "beacon": Entry("gpu.beacon", "Beacon", "GPU progress"),
    "capture": Entry("gpu.capture", "Capture", "kernel traces"),
    "losses": Entry("learning.losses", "Losses", "losses and gradient norms"),
    "post-mortem": Entry("learning.post_mortem", "PostMortem", "the operands and the graph of a failed step"),
    "inspect": Entry("learning.inspection", "Inspection", "the operations of inspected steps"),
    "last-numbers": Entry("learning.last_numbers", "LastNumbers", "the last numbers"),
    "untrained": Entry("learning.untrained", "Untrained", "untrained parameters"),
    "audits": Entry("learning.audits", "Audits", "the audits of the training"),
    "gradients": Entry("learning.gradients", "Gradients", "the use of gradients"),
    "idle-optimizers": Entry("learning.idle_optimizers", "IdleOptimizers", "steps that never happen"),
    "modes": Entry("learning.modes", "Modes", "training and eval modes"),
    "scoring": Entry("learning.scoring", "Scoring", "the mode of evaluations with no loader"),
    "objectives": Entry("learning.objectives", "Objectives", "what the loss is made of"),
    "rates": Entry("learning.rates", "Rates", "learning-rate schedules"),
    "loads": Entry("learning.loads", "Loads", "loaded checkpoints"),
    "resumes": Entry("learning.resumes", "Resumes", "what a resume restores"),
    "overlaps": Entry("learning.overlaps", "Overlaps", "samples that loaders share"),
    "debugging": Entry("speed.debugging", "Debugging", "debugging modes"),
    "precision": Entry("speed.precision", "Precision", "the model's precision"),
    "pace": Entry("speed.pace", "Pace", "the pace of steps"),
    "memory": Entry("processes.memory", "Memory", "the trainer's memory"),
    "saves": Entry("speed.saves", "Saves", "checkpoints and failed writes"),
    "trackers": Entry("processes.trackers", "Trackers", "the job's runs in experiment trackers"),
    "compiles": Entry("speed.compiles", "Compiles", "compiling"),
    "compiler": Entry("core.compiler", "Compiler", "anything under torch.compile"),
}
_BY_FILE = {f"{entry.module.replace('.', '/')}.py": name for name, entry in PROBES.items()}


def probe_among(files: Iterable[str]) -> str | None:
    """The first probe whose code is in one of these."""
    return next(filter(None, (_BY_FILE.get(file.rpartition("/dltrace/agent/")[2]) for file in files)), None)
