"""Cases, directory layouts, patients and splits."""
