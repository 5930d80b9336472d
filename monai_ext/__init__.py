"""MONAI components and bundles for medical images. Import public names from the namespaces."""

__version__ = "0.1.0"
