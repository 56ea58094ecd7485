"""The crash-proof record: one memory-mapped file for each process."""
