"""Identify cases by digests of their files and content, and find them among the cases of a run."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from monai_ext.data import InputError, visible_files
from monai_ext.data.identity.content import CONTENT_KEYS, SIGNATURE_TYPES, identify_content
from monai_ext.data.identity.file_digests import compute_files_digest, list_input_files
from monai_ext.data.readers.scans import is_volume_file
from monai_ext.ops.signatures import find_similar_signatures
from monai_ext.utils.progress import track_progress


def identify_cases(cases: Sequence[dict], with_labels: bool = False) -> list[dict[str, str]]:
    """Return each case's ``file``, ``patient`` and ``digest``, and ``pixels`` if it is one patient's region of a file.

    With `with_labels`, ``label`` is the digest of the label file, or the class name.
    """
    compute_digest, identities = cache(_compute_file_digest), []
    for case in cases:
        image = Path(case["image"])
        identity = {"file": image.name, "patient": case["patient"], "digest": compute_digest(image)}
        if "label_file" in case:  # the pixel indices as a hexadecimal bit mask
            identity["pixels"] = np.packbits(np.bincount(case["pixels"]) > 0, bitorder="little")[::-1].tobytes().hex()
        if with_labels and (label := case.get("label_file", case.get("label"))) is not None:
            identity["label"] = compute_digest(label) if isinstance(label, Path) else str(label)
        identities.append(identity)
    return identities


def identify_case_contents(
    cases: Sequence[dict], with_labels: bool = False, references: Sequence[dict] = ()
) -> list[dict[str, str]]:
    """Extend `identify_cases` by the `CONTENT_KEYS`, from a case's ``facts``, from `references` or from its file."""
    references_by_digest = {entry["digest"]: entry for entry in references if _has_signature(entry)}
    identities = identify_cases(cases, with_labels)
    for case, identity in zip(track_progress(cases, "Identifying"), identities, strict=True):
        with suppress(InputError):  # an unreadable file is reported when its case is processed
            if isinstance(case.get("facts"), dict) and "content" in case["facts"]:
                content = case["facts"]
            elif identity["digest"] in references_by_digest and len(list_input_files(case)) == 1:
                content = references_by_digest[identity["digest"]]
            else:
                content = identify_content(case)
            identity |= {key: content[key] for key in CONTENT_KEYS if key in content}
    return identities


def find_overlapping_patients(identities: Sequence[dict], references: Sequence[dict]) -> set[str]:
    """Return the patients of `identities` who have a case that matches one of `references`."""
    pairs = [*_find_equal_cases(identities, references), *_find_similar_cases(identities, references)]
    return {entry["patient"] for entry, matches in pairs if any(_has_region_overlap(entry, item) for item in matches)}


def remove_identifiers(entries: Sequence[dict]) -> list[dict[str, str]]:
    """Return only the digests of `entries`, sorted, so that they reveal no name, label, order or grouping."""
    groups = _group_by_key(entries, "digest")
    digests = {
        tuple((key, entry[key]) for key in ("digest", "pixels", *CONTENT_KEYS) if key in entry)
        for entry in entries
        if "is_blank" not in entry and (_is_distinctive(entry) or _has_one_patient(groups[entry["digest"]]))
    }
    return [dict(items) for items in sorted(digests)]


def _find_equal_cases(identities: Sequence[dict], references: Sequence[dict]) -> Iterator[tuple[dict, list[dict]]]:
    identities = [entry for entry in identities if "is_blank" not in entry]  # any patient may have the same one
    for key in ("digest", "content"):
        references_by_digest = _group_by_key(references, key)
        for digest, entries in _group_by_key(identities, key).items():
            if matches := references_by_digest.get(digest):
                # Nearly blank slices of different patients may be equal, so a shared digest is not sufficient.
                is_unique = _has_one_patient(entries) and _has_one_patient(matches)
                file_names = {match.get("file") for match in matches}
                for entry in entries:
                    if is_unique or _is_distinctive(entry) or entry["file"] in file_names:
                        # Equal headers may have different data files; `_find_similar_cases` decides on those.
                        yield entry, [item for item in matches if not (_has_signature(entry) and _has_signature(item))]


def _find_similar_cases(identities: Sequence[dict], references: Sequence[dict]) -> Iterator[tuple[dict, list[dict]]]:
    for key, options in SIGNATURE_TYPES.items():
        entries, candidates = ([entry for entry in group if key in entry] for group in (identities, references))
        queries, stored = ([entry[key] for entry in group] for group in (entries, candidates))
        if stored:
            for entry, indices in zip(entries, find_similar_signatures(queries, stored, **options), strict=True):
                yield entry, [candidates[index] for index in indices]


def _is_distinctive(entry: dict) -> bool:
    return "pixels" in entry or _has_signature(entry)


def _has_signature(entry: dict) -> bool:
    return not SIGNATURE_TYPES.keys().isdisjoint(entry)


def _has_one_patient(entries: Sequence[dict]) -> bool:
    return len({entry.get("patient") for entry in entries}) == 1


def _group_by_key(identities: Sequence[dict], key: str) -> dict[str, list[dict]]:
    groups: dict[str, list[dict]] = {}
    for entry in identities:
        if key in entry:
            groups.setdefault(entry[key], []).append(entry)
    return groups


def _has_region_overlap(entry: dict, reference: dict) -> bool:
    if "pixels" not in entry or "pixels" not in reference or reference.get("patient") == entry["patient"]:
        return True
    return bool(int(reference["pixels"], 16) & int(entry["pixels"], 16))


def _compute_file_digest(image: Path) -> str:
    """Return the digest that split files store. Of a large 2D image or slide, it covers the first and last chunk."""
    paths = list(visible_files(image)) if image.is_dir() else [image]
    if image.suffix.lower() in (".mhd", ".nhdr"):  # the voxels are in a sibling file of the header
        paths = sorted(image.parent.glob(f"{glob.escape(image.stem)}.*"))
    return compute_files_digest(paths, None if is_volume_file(image) else 2)
