"""Digests that identify an input by its bytes or its content, and the record of which input a result belongs to."""
