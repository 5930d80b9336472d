"""Exploration of mass spectrometry images without labels."""
