import pytest
from jobs import problems
from numerics_cases import FAULTS, check_case, run_cases

from dltrace.timeline.learning.numerics import curves

pytestmark = pytest.mark.gpu
ALONE = ["nan_norm", "nan_batch", "nan_raises", "scaler_overflows", "head_replaced", "master_weights"]
ON_NCCL = ["ranks_bypass", "ranks_accumulate", "ranks_one_nan", "ranks_fsdp", "ranks_fsdp_nan"]


@pytest.mark.parametrize("name", [*ALONE, *ON_NCCL])
def test_a_case_on_a_gpu(workspace, name):
    diagnosis = run_cases(workspace, [name], DEVICE="cuda", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")[name]
    # The line at which a GPU's number arrives varies.
    check_case(diagnosis, FAULTS[name]._replace(marker=None) if name in FAULTS else None)


@pytest.mark.gpu_timing
def test_a_nan_loss_is_proven(workspace, gpu_turn):
    """By the last check of the weights, which an exit does not wait for on a GPU that other jobs hold up."""
    test_a_case_on_a_gpu(workspace, "nan_loss")


def test_nothing_synchronises_and_each_loss_is_recorded(workspace):
    script = workspace.script("""
        import torch
        model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(4)]).cuda()
        optimizer, losses = torch.optim.Adam(model[1:].parameters(), 1e-5, fused=True), []
        batches = torch.utils.data.DataLoader(torch.rand(480, 2048, device="cuda"), 4)
        torch.cuda.set_sync_debug_mode("error")
        for step, batch in enumerate(batches):
            loss = model(batch.repeat(512, 1)).square().mean() * (float("nan") if step == 100 else 1)
            loss = loss.to([torch.float32, torch.bfloat16, torch.float16, torch.float64][step % 4])
            model.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            losses.append(loss.detach())
        torch.cuda.set_sync_debug_mode("default")
        print(*(loss.item() for loss in losses))
    """)
    result, report = workspace.dltrace(script), workspace.report()
    assert (result.returncode, report["gaps"]) == (0, [])
    assert [(finding["kind"], finding["batch"]) for finding in problems(report)][:2] == [
        ("non-finite", 100),
        ("untrained-parameters", None),
    ]
    assert [str(point.value) for point in curves(workspace.timeline().trainers[0]).loss] == result.stdout.split()


def test_the_last_losses_are_awaited_from_a_gpu_that_is_seconds_behind(workspace):
    script = workspace.script("""
        import torch
        model = torch.nn.Linear(8, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(40):
            torch.cuda._sleep(3 * 10**8 if step >= 25 else 1)
            (model(torch.rand(8, device="cuda")).sum() * (float("nan") if step == 38 else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    assert workspace.dltrace(script).returncode == 0
    assert [(finding["kind"], finding["batch"]) for finding in problems(workspace.report())][:1] == [("non-finite", 38)]


def test_workers_free_nothing_of_ours(workspace):
    script = workspace.script("""
        import gc, torch
        class Rows(list):
            def __getitem__(self, index):
                gc.collect()
                return torch.rand(8)
        model = torch.nn.Linear(8, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for epoch in range(3):
            for step, batch in enumerate(torch.utils.data.DataLoader(Rows(range(6)), num_workers=2, pin_memory=True)):
                batch = batch.cuda(non_blocking=True)
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if step == 3:
                    break
    """)
    result = workspace.dltrace(script)
    assert result.returncode == 0, result.stderr
    assert "inherited-garbage" not in [finding["kind"] for finding in workspace.report()["findings"]]
    assert len(curves(workspace.timeline().trainers[0]).loss) == 12
