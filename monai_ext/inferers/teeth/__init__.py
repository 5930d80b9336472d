"""Inference on whole jaws."""
