"""Whole-volume inference with 2D networks, and needle search."""
