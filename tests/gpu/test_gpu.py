import os
import re
import statistics
import subprocess

import pytest
from jobs import DLTRACE, EXAMPLES, TESTS, check_cause, problems, torchrun

from dltrace.journal import records

pytestmark = pytest.mark.gpu
SCRIPTS = TESTS / "gpu/scripts"
MEMORY, RANKS = SCRIPTS / "cuda_memory.py", SCRIPTS / "gpu_ranks.py"
LOOPS, SYNCS, FAULTS = SCRIPTS / "gpu_loops.py", SCRIPTS / "gpu_syncs.py", SCRIPTS / "gpu_faults.py"
ABORT = "--hang-after", "5", "--on-hang", "abort"


@pytest.mark.parametrize(
    ("name", "mentions"),
    [("metric_sync_crash.py", ["MedianScore", "all_gather"]), ("pinned_batch_crash.py", ["pinned", "local 'images'"])],
)
def test_the_fork_crash_is_explained_and_the_guard_prevents_it(workspace, name, mentions):
    assert workspace.dltrace(EXAMPLES / name).returncode == 1
    check_cause(workspace.report(), name, "inherited-garbage", mentions=mentions, severity="error", confidence="proven")
    # The example ends just after its fork, and on a crowded machine that would cut the rehearsal short.
    going_on = workspace.script("""
        import runpy, sys, time
        runpy.run_path(sys.argv[1], run_name="__main__")
        time.sleep(20)
    """)
    assert workspace.dltrace("--guard", going_on, EXAMPLES / name).returncode == 0
    check_cause(workspace.report(), name, "inherited-garbage", mentions=["--guard"], severity="warning")


@pytest.mark.parametrize(
    ("case", "marker", "words"),
    [
        ("leak", "leaks", "a leak"),
        ("huge", "allocates", "one request"),
        ("fragmentation", "allocates", "fragmentation"),
        ("neighbour", "allocates", "another process"),
        ("evaluation", "keeps graphs", "evaluation keeps"),
        ("adam", "makes state", "whatever the batch size"),
    ],
)
def test_kinds_of_out_of_memory_are_told_apart(workspace, case, marker, words):
    workspace.dltrace(MEMORY, case)
    check_cause(workspace.report(), MEMORY, "cuda-oom", marker, [words])
    assert list(workspace.runs.rglob("cuda-memory-*.pickle"))


def test_a_caught_out_of_memory_error_is_information(workspace):
    workspace.dltrace(MEMORY, "caught")
    assert [(finding["kind"], finding["severity"]) for finding in workspace.report()["findings"]] == [
        ("cuda-oom", "info")
    ]


def test_cuda_in_a_worker(workspace):
    script = workspace.script("""
        import torch
        data = torch.utils.data.TensorDataset(torch.ones(8, 2).cuda())
        list(torch.utils.data.DataLoader(data, 2, num_workers=1, multiprocessing_context="fork"))
    """)
    workspace.dltrace(script)
    check_cause(workspace.report(), script, "cuda-in-worker", mentions=["TensorDataset.tensors[0]"])


def test_a_cuda_error_names_its_batch_and_samples(workspace):
    script = workspace.script("""
        import torch
        for labels in torch.utils.data.DataLoader([0] * 9 + [7] * 7, batch_size=4):
            torch.nn.functional.cross_entropy(torch.ones(4, 3).cuda(), labels.cuda()).item()
    """)
    workspace.dltrace(script)
    check_cause(workspace.report(), script, "cuda-error", mentions=["8, 9, 10 and 11"], batch=2)


def test_memory_and_utilisation_are_recorded_but_cuda_is_never_initialised_for_the_user(workspace):
    script = workspace.script("""
        import time, torch
        loader = torch.utils.data.DataLoader(torch.ones(8, 1000), num_workers=1, pin_memory=False)
        list(loader)
        print(torch.cuda.is_initialized())
        kept = torch.ones(1 << 20).cuda(), torch.ones(1 << 20).pin_memory()
        for batch in loader:
            time.sleep(0.5)
    """)
    assert workspace.dltrace(script).stdout == "False\n"
    run = workspace.timeline()
    at_fork = next(memory for memory in run.trainers[0].events(records.CudaMemory) if memory.at_fork)
    assert (at_fork.allocated, at_fork.pinned) == (4 << 20, 4 << 20)
    assert run.nodes[0].events(records.GpuSample)
    assert not problems(workspace.report())


@pytest.mark.parametrize("slow_cycles", [0, 100_000_000], ids=["healthy", "slow device"])
@pytest.mark.gpu_timing
def test_a_rank_whose_device_is_slow_under_nccl(workspace, gpu_turn, slow_cycles):
    script = workspace.script(f"""
        import os, torch
        rank = int(os.environ["RANK"])
        os.environ.update(NCCL_HOSTID=f"host{{rank}}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")  # to share a GPU
        torch.distributed.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
        for batch in torch.utils.data.DataLoader(torch.full((60, 4), float(rank))):
            loss = model(batch.cuda()).mean()
            loss.register_hook(lambda _: torch.cuda._sleep(rank * {slow_cycles}))
            loss.backward()
            loss.item()
        torch.distributed.destroy_process_group()
    """)
    assert workspace.dltrace(*torchrun(), script).returncode == 0
    found = [(finding["kind"], finding["rank"]) for finding in problems(workspace.report())]
    assert found == ([("straggler", 1)] if slow_cycles else [])


def train(workspace, *words, script=LOOPS):
    """Its seconds a step, by its own clock."""
    done = workspace.dltrace("--hang-after", "600", script, *words)
    assert "synchroniz" not in done.stderr
    return float(done.stdout)


def gpu_of(report):
    return (report["loaders"] or report["loops"])[0]["gpus"][0]


@pytest.mark.slow
@pytest.mark.parametrize("words", [("Planted", "loader"), ("PlantedWithSyncs", "none")], ids="-".join)
@pytest.mark.gpu_timing
def test_planted_work_is_found_in_its_phase(workspace, words):
    train(workspace, *words)
    gpu = gpu_of(report := workspace.report())
    found = [gpu["busy_seconds"][phase] for phase in ("forward", "backward", "optimizer")]
    print(found)
    assert found == pytest.approx([0.01, 0.02, 0.005], rel=0.1)
    assert (gpu["limited_by"], problems(report)) == ("gpu", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "workers"), [("SlowInput", 0), ("SlowInputWithItem", 0), ("ComputedInput", 1), ("GraphedSlowInput", 0)]
)
@pytest.mark.gpu_timing
def test_more_workers_give_the_gain_that_was_promised(workspace, case, workers):
    before = train(workspace, case, "loader", workers)
    fix = check_cause(workspace.report(), LOOPS, "input-bound")["fix"]
    wanted, promised = re.search(r"num_workers=(\d+) .* ([\d.]+) times", fix).groups()
    measured = before / train(workspace, case, "loader", wanted)
    print(promised, measured)
    assert float(promised) == pytest.approx(measured, rel=0.25)


@pytest.mark.slow
@pytest.mark.gpu_timing
def test_padding_gives_a_gain_where_it_is_advised(workspace):
    def advises_padding():
        return any("pad it" in finding["fix"] for finding in workspace.report()["findings"])

    before = train(workspace, "VariedLengths", "none")
    assert advises_padding()
    after = train(workspace, "PaddedLengths", "none")
    print(before, after)
    assert after < before
    assert not advises_padding()


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        *((case, "loader") for case in ("Tolist", "Nonzero", "Print", "Compiled")),
        *((case, "none") for case in ("Cpu", "Branch", "Mask", "Copy")),
    ],
    ids="-".join,
)
@pytest.mark.gpu_timing
def test_costly_syncs_are_found_at_their_line(workspace, words):
    train(workspace, *words, script=SYNCS)
    check_cause(workspace.report(), SYNCS, "host-sync", f"syncs in {words[0]}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "source", "limit"),
    [
        ("FreeSyncs", "loader", "gpu"),
        ("SyncsBehindLaunches", "none", "gpu"),
        ("HiddenInput", "loader", "gpu"),
        ("OnASideStream", "loader", "gpu"),
        ("GraphedHiddenInput", "loader", "gpu"),
        ("GraphedWithItem", "loader", "gpu"),
        ("Graphed", "none", "gpu"),
        ("Toy", "loader", "launches"),
        ("ManySmallKernels", "loader", "launches"),
        ("OneItem", "none", None),
    ],
)
@pytest.mark.gpu_timing
def test_healthy_loops_and_what_limits_them(workspace, case, source, limit):
    train(workspace, case, source)
    assert not problems(report := workspace.report())
    assert limit in (None, gpu_of(report)["limited_by"])


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "source"), [("forward", "none"), ("backward", "loader"), ("optimizer", "none")])
def test_a_stuck_kernel_is_named_by_its_step_and_phase(workspace, phase, source):
    workspace.dltrace(*ABORT, FAULTS, f"StuckIn{phase.title()}", source)
    assert f"in the {phase}" in check_cause(workspace.report(), LOOPS, "gpu-stuck", phase, batch=20)["summary"]


@pytest.mark.slow
def test_a_stuck_kernel_gets_no_phase_where_a_graph_hides_them(workspace):
    workspace.dltrace(*ABORT, FAULTS, "StuckBeforeAGraph", "loader")
    assert check_cause(workspace.report(), FAULTS, "gpu-stuck")["summary"].endswith("queued in batch 20")


@pytest.mark.slow
@pytest.mark.parametrize(("case", "kind"), [("StuckOnOneRank", "gpu-stuck"), ("WaitsForASleepingRank", "stall")])
def test_a_stuck_kernel_is_told_from_nccl_waiting_for_a_rank(workspace, case, kind):
    workspace.dltrace(*ABORT, *torchrun(), RANKS, case)
    check_cause(workspace.report(), RANKS, kind, rank=1, batch=20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kind", "marker", "mentions"),
    [("StuckBetweenShards", "gpu-stuck", None, ["has not reached it"]), ("WaitsBetweenShards", "stall", "sleeps", [])],
)
def test_a_gpu_that_has_not_started_a_collective_is_told_from_a_late_host(workspace, case, kind, marker, mentions):
    workspace.dltrace(*ABORT, *torchrun(), RANKS, case, "none")
    check_cause(workspace.report(), RANKS, kind, marker, mentions, rank=1, batch=20)


@pytest.mark.slow
def test_a_collective_that_all_gpus_have_started_points_to_the_network(workspace):
    loopback_up = 'import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))'
    alone = "unshare", "--net", "sh", "-c", '"$1" -c "$0" && exec "$@"', loopback_up
    job = [*alone, *DLTRACE, *ABORT, *torchrun(), RANKS, "WaitsForTheNetwork", "none"]
    workspace.run(job, env={"HOSTS_NETWORK": os.readlink("/proc/self/ns/net")})
    check_cause(workspace.report(), RANKS, "stall", "never ends", ["have all started it"], rank=None)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["Sharded", "ShardedWithASlowGpu", "TensorParallelWithASlowGpu"])
@pytest.mark.gpu_timing
def test_a_slow_gpu_is_told_from_the_ones_that_wait_for_it(workspace, case):
    assert workspace.dltrace("--hang-after", "600", *torchrun(), RANKS, case, "none").returncode == 0
    report = workspace.report()
    if case == "Sharded":
        assert not problems(report)
    else:
        check_cause(report, RANKS, "straggler", mentions=["Its GPU is slower"], rank=1)
        assert [loop["gpus"][0]["limited_by"] for loop in report["loops"]] == ["communication", "gpu"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kind", "marker", "mentions"),
    [("Hoards", "trainer-memory-growth", "hoards", ["GPU memory", "4.0 MiB"]), ("Slows", "slowdown", None, [])],
)
@pytest.mark.gpu_timing
def test_a_gpu_that_fills_or_slows_over_time(workspace, case, kind, marker, mentions):
    assert workspace.dltrace("--hang-after", "600", FAULTS, case, "none").returncode == 0
    check_cause(workspace.report(), FAULTS, kind, marker, mentions)


@pytest.mark.slow
def test_long_kernels_that_do_real_work_are_not_ended(workspace, gpu_turn):
    assert workspace.dltrace(*ABORT, FAULTS, "LongKernels").returncode == 0
    assert not problems(workspace.report())


@pytest.mark.slow
@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_running_out_of_memory_names_the_large_variable(workspace, allocator):
    workspace.dltrace(FAULTS, "LongSequence", "none", env={"PYTORCH_CUDA_ALLOC_CONF": f"backend:{allocator}"})
    check_cause(
        workspace.report(), FAULTS, "cuda-oom", "runs out", ["x [790080, 256]"] * (allocator == "native"), batch=20
    )


@pytest.mark.slow
@pytest.mark.gpu_timing
def test_a_capture_names_the_top_kernel_and_leaves_the_job_as_it_was(workspace):
    job = workspace.start([*DLTRACE, "--hang-after", "600", LOOPS, "Captured"], stdin=subprocess.PIPE)
    before = [float(job.stdout.readline()) for _ in range(4)]
    assert "spin_kernel" in workspace.dltrace("capture").stdout.splitlines()[2]
    after = [float(job.stdout.readline()) for _ in range(12)][-4:]
    print(statistics.median(before), statistics.median(after))
    assert int(job.communicate()[0].split()[-2]) > 0
    assert job.returncode == 0
    assert "spin_kernel" in workspace.report()["captures"][0]["kernels"][0]["name"]
