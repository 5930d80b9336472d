"""Stain normalization, separation and augmentation for H&E images."""
