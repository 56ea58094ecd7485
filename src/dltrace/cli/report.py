"""`dltrace report [RUN ...]`"""

from __future__ import annotations

import argparse
import json
import sys

from dltrace.analysis.diagnosis import diagnose
from dltrace.analysis.loading import load_run
from dltrace.cli.arguments import add_run_argument, run_folders
from dltrace.exporters import json_report, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    views = parser.add_mutually_exclusive_group()
    views.add_argument("--json", action="store_true", help="print one JSON object")


def main(arguments: argparse.Namespace) -> int:
    diagnosis = diagnose(load_run(run_folders(arguments)))
    if arguments.json:
        print(json.dumps(json_report.report(diagnosis), indent=1))
    else:
        terminal.print_report(diagnosis, sys.stdout)
    return 0
