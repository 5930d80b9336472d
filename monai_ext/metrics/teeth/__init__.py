"""Scores of tooth segmentation."""
