"""One process for each node, beside the job: it samples, watches for hangs, and prints the verdict."""
