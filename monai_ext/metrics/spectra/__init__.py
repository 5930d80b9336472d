"""Classification scores and marker attribution for mass spectra."""
