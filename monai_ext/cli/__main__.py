"""Run ``monai-ext`` as ``python -m monai_ext.cli``."""

from monai_ext.cli.main import main

main()
