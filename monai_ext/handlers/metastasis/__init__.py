"""Handlers of the metastasis bundle."""
