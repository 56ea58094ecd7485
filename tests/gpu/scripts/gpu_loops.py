"""Training loops on a GPU: `gpu_loops.py CASE [loader|none] [WORKERS]`. Each prints its seconds a step at the end."""

import fcntl
import itertools
import os
import random
import statistics
import sys
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

CASE, SOURCE, WORKERS = (*sys.argv[1:], *("loader", "0")[len(sys.argv) - 2 :])
FOR_EVER = 2**50  # cycles


def cycles_a_second():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):
        start.record()
        torch.cuda._sleep(10**8)
        end.record()
        end.synchronize()
    return 10**11 / start.elapsed_time(end)


class Rows(Dataset):
    def __init__(self, width, load):
        self.row, self.load = torch.rand(width), load

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        self.load()  # loads
        return self.row


class Loop:
    """A case overrides what it needs."""

    width, depth, rows, load_seconds, seconds = 256, 2, 64, 0, 2.5

    def __init__(self):
        layers = (layer for _ in range(self.depth) for layer in (nn.Linear(self.width, self.width), nn.Tanh()))
        self.model = nn.Sequential(*layers).cuda()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)
        self.number = 0

    def load(self):
        if self.load_seconds:
            time.sleep(self.load_seconds)

    def forward(self, x):
        return self.model(x).square().mean()  # forward

    def afterwards(self, x, loss):
        pass

    def step(self, x):
        loss = self.forward(x)
        self.optimizer.zero_grad()
        loss.backward()  # backward
        self.optimizer.step()  # optimizer
        self.afterwards(x, loss)

    def batches(self):
        if SOURCE == "none":
            return (torch.rand(self.rows, self.width, device="cuda") for _ in itertools.count())
        loader = DataLoader(Rows(self.width, self.load), num_workers=int(WORKERS), pin_memory=True)
        return (row.cuda(non_blocking=True).repeat(self.rows, 1) for row in loader)

    def train(self):
        times = []
        for self.number, x in enumerate(self.batches()):  # noqa: B020
            self.step(x)
            times.append(time.perf_counter())
            if self.number == 9:
                torch.cuda.synchronize()
                times[-1] = time.perf_counter()
            if self.number > 40 and times[-1] > times[9] + self.seconds:
                break
        torch.cuda.synchronize()
        print((time.perf_counter() - times[9]) / (len(times) - 10))


class Heavy(Loop):
    width, depth, rows = 4096, 4, 2048


class Planted(Loop):
    """10 ms of forward, 20 ms of backward and 5 ms of optimizer."""

    def __init__(self):
        super().__init__()
        self.cycles = int(cycles_a_second() / 1000)
        self.optimizer.register_step_pre_hook(lambda *_: torch.cuda._sleep(5 * self.cycles))

    def forward(self, x):
        loss = super().forward(x)
        torch.cuda._sleep(10 * self.cycles)
        loss.register_hook(lambda _: torch.cuda._sleep(20 * self.cycles))
        return loss


class PlantedWithSyncs(Planted):
    def forward(self, x):
        loss = super().forward(x)
        assert not loss.isnan()
        return loss

    def afterwards(self, x, loss):
        loss.item()


class OnASideStream(Heavy):
    load_seconds = 0.008
    stream = None

    def step(self, x):
        self.stream = self.stream or torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            super().step(x)


class FreeSyncs(Heavy):
    def forward(self, x):
        for layer in self.model:
            x = layer(x)
            x[0, :4].tolist()
        return x.square().mean()

    def afterwards(self, x, loss):
        loss.item(), x.mean().cpu()


class SyncsBehindLaunches(Loop):
    """The host needs about half as long as the GPU for each phase, and then waits for it."""

    width, depth, rows = 1024, 60, 2048

    def step(self, x):
        loss = self.forward(x)
        loss.detach().cpu()
        self.optimizer.zero_grad()
        loss.backward()
        x.mean().cpu()
        self.optimizer.step()
        x.max().cpu()


class Toy(Loop):
    def afterwards(self, x, loss):
        torch.ones(8, 8).cuda(), torch.ones(8).cuda(), loss.item(), x.mean().item()


class OneItem(Loop):
    width, depth, rows = 4096, 4, 512

    def afterwards(self, x, loss):
        loss.item()
        time.sleep(0.006)


class ManySmallKernels(Loop):
    depth = 100


class HiddenInput(Heavy):
    load_seconds = 0.008


class SlowInput(Heavy):
    load_seconds = 0.045


class SlowInputWithItem(Heavy):
    load_seconds = 0.03

    def afterwards(self, x, loss):
        loss.item()


class ComputedInput(Loop):
    depth = 40

    def load(self):
        sum(number * number for number in range(600_000))


class Graphed(Heavy):
    """The whole step is one CUDA graph."""

    graph = None

    def step(self, x):
        if self.number < 3:
            self.static, side = x.clone(), torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                super().step(x)
            torch.cuda.current_stream().wait_stream(side)
            return
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # a loader's thread may be pinning
                super().step(self.static)
        self.static.copy_(x)
        self.graph.replay()


class GraphedHiddenInput(Graphed):
    load_seconds = 0.008


class GraphedWithItem(Graphed):
    def step(self, x):
        super().step(x)
        self.static[0, 0].item()


class GraphedSlowInput(Graphed):
    load_seconds = 0.045


class VariedLengths(Loop):
    """Convolutions over sequences of any length, for long enough to show how their lengths vary."""

    multiple, seconds = 1, 20  # the rule needs eight sizes, and at most one a second is recorded

    def __init__(self):
        self.model = nn.Sequential(*(nn.Conv1d(64, 64, 3 + 2 * index, padding="same") for index in range(8))).cuda()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)

    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return super().forward(x)

    def batches(self):
        chance = random.Random(0)
        while True:
            yield torch.rand(8, 64, -(-chance.randrange(100, 2000) // self.multiple) * self.multiple, device="cuda")


class PaddedLengths(VariedLengths):
    multiple = 64


class Captured(ManySmallKernels):
    """Prints the median step of each half second, until its input closes."""

    def train(self):
        times, x = [time.perf_counter()], torch.rand(self.rows, self.width, device="cuda")
        os.set_blocking(0, False)
        cycles = int(cycles_a_second() / 500)
        while True:
            torch.cuda._sleep(cycles)
            self.step(x)
            times.append(time.perf_counter())
            if times[-1] > times[0] + 0.5:
                print(statistics.median(b - a for a, b in itertools.pairwise(times)), flush=True)
                times = [time.perf_counter()]
                if sys.stdin.buffer.read() is not None:
                    break
        with torch.profiler.profile() as own:  # the user's profiler still works afterwards
            self.step(x)
        print(sum(event.device_type.name == "CUDA" for event in own.events()), "kernels")


def run(cases):
    torch.optim.SGD([torch.ones(1)], lr=1)  # slow imports, before its turn
    # To make or to end a CUDA context also holds up the GPU for other tests, so a turn lasts until the process ends.
    if not CASE.startswith(("Stuck", "Waits", "Long")) and os.environ.get("RANK", "0") == "0":
        fcntl.flock(os.open(os.path.join(tempfile.gettempdir(), "dltrace-gpu-turn.lock"), os.O_CREAT), fcntl.LOCK_EX)
    cases[CASE]().train()


if __name__ == "__main__":
    run(globals())
