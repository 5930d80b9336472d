"""Transforms for metastasis detection: patch loading, augmentation and compression, and the slide CRF."""
