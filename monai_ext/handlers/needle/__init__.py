"""Handlers that train and calibrate the needle networks."""
