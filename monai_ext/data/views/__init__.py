"""Inputs resampled to a model's grid."""
