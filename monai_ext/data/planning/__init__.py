"""Fingerprints of a dataset, and the training plans derived from them."""
