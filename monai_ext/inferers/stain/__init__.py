"""Stain normalization of files and slides."""
