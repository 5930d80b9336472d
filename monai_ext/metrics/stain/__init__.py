"""Color constancy of H&E images."""
