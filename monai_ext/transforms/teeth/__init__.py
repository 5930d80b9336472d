"""Transforms of intra-oral scans."""
