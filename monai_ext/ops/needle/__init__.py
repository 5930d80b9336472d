"""Needle geometry and fitting, and volume sampling on arbitrarily oriented grids."""
