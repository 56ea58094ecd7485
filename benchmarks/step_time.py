"""Step time under each tool, as a ratio to an untraced run. The tools take short turns in a shuffled order.

A second untraced run is the control. One process can be a few percent faster than its twin for its whole life, so
all are started afresh several times. Run: python benchmarks/step_time.py mlp --workers 0
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKLOADS = str(Path(__file__).resolve().with_name("workloads.py"))
LAUNCHERS = {
    "dltrace": [sys.executable, "-m", "dltrace", "--hang-after", "3600", WORKLOADS],
    "traceml": ["traceml", "run", WORKLOADS, "--mode", "summary"],
}
WARM_UP = 2


def one_round(arguments, tools, chance):
    """Each tool's seconds a step, for each turn."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = {tool: (f"{folder}/{tool}.in", f"{folder}/{tool}.out") for tool in tools}
        for tool in chance.sample(tools, len(tools)):
            list(map(os.mkfifo, pipes[tool]))
            words = " ".join(map(str, (arguments.workload, arguments.workers, tool, arguments.steps, *pipes[tool])))
            command, log = (
                LAUNCHERS.get(tool, [sys.executable, WORKLOADS]),
                stack.enter_context(open(f"{folder}/{tool}.log", "w")),
            )
            stack.enter_context(
                subprocess.Popen(command, cwd=folder, env={**os.environ, "WORKLOAD": words}, stdout=log, stderr=log)
            )
        channels = {
            tool: (stack.enter_context(open(ask, "w", buffering=1)), stack.enter_context(open(answer)))
            for tool, (ask, answer) in pipes.items()
        }
        seconds = {tool: [] for tool in tools}
        for _ in range(WARM_UP + arguments.turns):
            for tool in chance.sample(tools, len(tools)):
                print(file=channels[tool][0])
                seconds[tool].append(float(channels[tool][1].readline()))
                time.sleep(arguments.rest)
    return {tool: turns[WARM_UP:] for tool, turns in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["mlp", "resnet", "gpt"])
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--tools", nargs="+", default=["dltrace", "otel-span", "torch.profiler", "traceml"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--steps", type=int, default=100, help="in a turn")
    parser.add_argument("--rest", type=float, default=0.01, help="seconds after a turn, for its workers to prefetch")
    arguments, chance = parser.parse_args(), random.Random(0)
    tools = ["untraced", "control", *arguments.tools]
    rounds = [one_round(arguments, tools, chance) for _ in range(arguments.rounds)]
    step = statistics.median(turn for each in rounds for turn in each["untraced"])
    print(
        f"{arguments.workload}, {arguments.workers} workers: {step * 1000:.3f} ms a step. Median ratio, "
        "and its range over rounds:"
    )
    for tool in tools[1:]:
        ratios = [
            statistics.median(a / b for a, b in zip(each[tool], each["untraced"], strict=True)) for each in rounds
        ]
        print(f"  {tool:18} {statistics.median(ratios):.3f}  ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
