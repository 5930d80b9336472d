"""The built-in bundles that cannot run here, since a module that they require has no build for this Python."""

from importlib.util import find_spec

from monai_ext.bundle.location import list_bundles, read_extension_metadata

UNAVAILABLE_BUNDLES = [
    name
    for name in list_bundles()
    if not all(map(find_spec, read_extension_metadata(name).get("required_modules", ())))
]
