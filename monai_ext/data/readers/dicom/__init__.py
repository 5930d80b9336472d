"""Read DICOM series, segmentations and structure sets with pydicom."""
