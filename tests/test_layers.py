"""Imports point only at earlier stages, and what runs in the user's process needs only the standard library."""

import ast
import sys
from pathlib import Path

import pytest

import dltrace

PACKAGE = Path(dltrace.__file__).parent
BASE = {"frames", "messages", "privacy", "procfs", "settings", "runs", "launch", "journal"}
MAY_IMPORT = {
    "journal": BASE,
    "agent": BASE | {"agent"},
    "analysis": BASE | {"analysis"},
    "exporters": BASE | {"analysis", "exporters"},
    "monitor": BASE | {"analysis", "exporters", "monitor"},
    "cli": BASE | {"analysis", "exporters", "monitor", "cli"},
}


def imports(stage):
    for path in (PACKAGE / stage).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path.name, [*node.module.split("."), alias.name]) for alias in node.names)


@pytest.mark.parametrize("stage", MAY_IMPORT)
def test_imports_point_at_earlier_stages(stage):
    allowed = MAY_IMPORT[stage] | {"__version__"}
    assert [(file, name) for file, name in imports(stage) if name[0] == "dltrace" and name[1] not in allowed] == []
    assert [file for file, name in imports(stage) if name[0] == "torch"] == []


@pytest.mark.parametrize("stage", ["journal", "agent"])
def test_the_traced_process_gets_no_third_party_import(stage):
    assert {name[0] for _, name in imports(stage)} - sys.stdlib_module_names == {"dltrace"}
