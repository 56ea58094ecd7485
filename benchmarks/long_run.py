"""Memory, descriptors, disk and report time on long runs, at full size and at a tenth.

Run: python benchmarks/long_run.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """
import glob, sys, psutil, torch
epochs, batches, workers = map(int, sys.argv[1:])
loader = torch.utils.data.DataLoader(range(batches), num_workers=workers, collate_fn=len)
for _ in range(epochs):
    for batch in loader:
        pass
monitor = psutil.Process(int(glob.glob("dltrace-runs/*/*/monitor-*")[0].split("-")[-2]))
for name, process in (("trainer", psutil.Process()), ("monitor", monitor)):
    print(f"{name} {process.memory_info().rss / 1e6:.0f} MB and {process.num_fds()} descriptors", end=", ")
"""
DLTRACE = [sys.executable, "-m", "dltrace"]

for epochs, batches, workers in ((1, 100_000, 0), (1, 1_000_000, 0), (200, 4, 2), (2000, 4, 2)):
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "capture_output": True, "text": True, "check": True}
        job = subprocess.run(
            [*DLTRACE, "run", "--", sys.executable, "-c", JOB, *map(str, (epochs, batches, workers))], **options
        )
        disk = sum(path.stat().st_blocks * 512 for path in Path(folder).rglob("*"))
        start = time.perf_counter()
        subprocess.run([*DLTRACE, "report"], **options)
        size = f"{epochs} x {batches:,} batches, {workers} workers"
        print(f"{size}: {job.stdout}disk {disk / 1e6:.0f} MB, report {time.perf_counter() - start:.2f} s", flush=True)
