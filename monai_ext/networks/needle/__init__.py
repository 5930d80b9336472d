"""Networks that classify voxels from planes through a volume."""
