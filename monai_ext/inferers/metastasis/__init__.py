"""Heatmap inference and lesion extraction for whole slides."""
