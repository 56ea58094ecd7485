"""Paths as the page shows them."""

from __future__ import annotations

import re

from dltrace.exporters.terminal import short_path

_LIBRARY_ROOT = re.compile(r".*(?:/(?:site|dist)-packages/|/lib(?:64)?/python3[\d.t]*/)")


def place(file: str, line: int) -> str:
    """A library's file by its package, and the user's relative to where they are."""
    return short_path(_LIBRARY_ROOT.sub("", file, count=1)) + (f":{line}" if line else "")
