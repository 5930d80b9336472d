"""Tensor operations on mass spectra."""
