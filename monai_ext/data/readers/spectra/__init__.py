"""Readers for imzML files, text spectra and pixel labels."""
