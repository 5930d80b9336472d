"""Errors, atomic writes, the output lock, paths, devices, distributed jobs and progress bars."""
