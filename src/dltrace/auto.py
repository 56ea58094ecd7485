"""Importing this module turns tracing on, with the options in the `DLTRACE_*` variables."""

from dltrace.agent.hook import arm

arm()
