"""Transforms for needles in 3D ultrasound."""
