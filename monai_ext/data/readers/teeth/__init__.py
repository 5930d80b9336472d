"""Meshes and tooth labels."""
