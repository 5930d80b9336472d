"""Layers and backbones for point clouds."""
