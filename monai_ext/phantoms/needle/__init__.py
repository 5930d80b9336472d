"""Simulated needles and ultrasound backgrounds."""
