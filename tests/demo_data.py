from monai_ext.bundle import write_demo_data

# A barely trained network detects something everywhere, so its inference time grows with the data.
OPTIONS = {
    "needle_us_triplanar": {"size_mm": (20, 17, 18)},
    "lymph_node_metastasis_wsi": {"patients": 4},
    "msi_tumor_classification": {"size": (4, 5), "bins": 3000},
}


def write_small_demo_data(name, directory, patients=6):
    """Write the phantoms of the bundle `name` for a test that trains for a few steps, and return their data list."""
    return write_demo_data(name, directory, **{"patients": patients} | OPTIONS.get(name, {}))
