"""The ``monai-ext`` command."""
