"""Embed the patches of slides, and classify slides from those features."""
