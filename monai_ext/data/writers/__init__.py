"""File writers, one module per format."""
