"""Whole slides and their annotations."""
