"""Checks that look into a dataset, at its first batches or after an error."""
