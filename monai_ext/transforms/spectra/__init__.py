"""Transforms of mass spectra."""
