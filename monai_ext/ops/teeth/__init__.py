"""The geometry and the numbering of a dental arch."""
