"""Describe the weights that a run starts from, so that its card and its published copy credit them."""

from pathlib import Path
from typing import Any

from monai_ext.bundle.location import find_source_bundle, read_metadata
from monai_ext.bundle.weights import find_weights_file
from monai_ext.data import reading
from monai_ext.data.identity.file_digests import compute_files_digest
from monai_ext.utils.files import StrPath

DATA_LICENSE = "docs/data_license.txt"
INHERITED_LICENSE_HEADER = "These weights were fine-tuned from others, which came with the terms below.\n\n"
ORIGIN_KEYS = ("name", "version", "authors", "copyright", "data_source")
MAX_TITLE_LENGTH = 120


def describe_origin(init: StrPath | None) -> list[dict[str, Any]]:
    """Return one entry for the weights of `init`, followed by those of its own origins. No entry contains a path."""
    if not init:
        return []
    entry = {"digest": compute_files_digest([find_weights_file(init)])}
    if (root := find_source_bundle(init)) is None:
        return [entry]
    metadata = read_metadata(root)
    entry |= {key: str(metadata[key]) for key in ORIGIN_KEYS if key in metadata}
    if text := read_license(root / "LICENSE"):
        entry["license"] = " ".join(text.partition("\n\n")[0].split())[:MAX_TITLE_LENGTH]
    return [entry, *metadata.get("monai_ext", {}).get("origin", [])]


def read_inherited_terms(init: Path, bundle_root: Path) -> str:
    """Return the data license of `init`, and its ``LICENSE`` unless the trained bundle `bundle_root` has the same."""
    terms = [read_license(init / DATA_LICENSE).removeprefix(INHERITED_LICENSE_HEADER)]
    if (text := read_license(init / "LICENSE")) != read_license(bundle_root / "LICENSE"):
        terms.append(text)
    return INHERITED_LICENSE_HEADER + "\n\n".join(filter(None, terms)) if any(terms) else ""


def read_license(path: Path) -> str:
    """Return the text of the license file `path`, which is empty if there is no such file."""
    with reading(path, "UTF-8 text"):
        return path.read_text(encoding="utf-8-sig").strip() if path.is_file() else ""
