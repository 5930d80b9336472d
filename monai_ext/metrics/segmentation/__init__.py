"""Scores of 2D and 3D segmentations."""
