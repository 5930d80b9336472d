"""Read data lists and directories of slides and patches."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import tifffile
from PIL import Image

from monai_ext.data.datalist.cases import assign_patients, collect_cases, map_cases, read_cases
from monai_ext.data.datalist.inputs import read_inputs
from monai_ext.data.datalist.layouts import check_single_label
from monai_ext.data.datalist.lists import locate_listed_file
from monai_ext.data.datalist.patch_classes import (
    CLASSES,
    LESION_CLASSES,
    check_classes,
    find_tumor_classes,
    infer_classes,
    parse_class,
)
from monai_ext.data.datalist.patients import guess_patients
from monai_ext.data.readers.images import IMAGE_EXTENSIONS, TIFF_EXTENSIONS
from monai_ext.data.readers.slides.annotations import check_mask_value, check_single_scene
from monai_ext.data.readers.slides.lookup import SLIDE_EXTENSIONS, is_slide
from monai_ext.data.readers.slides.polygons import POLYGON_EXTENSIONS
from monai_ext.data.readers.slides.scaled import check_mpp
from monai_ext.utils.errors import InputError, reading
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import split_extension, unique_stems, visible_files

__all__ = ["read_metastasis_cases", "read_metastasis_inputs"]

EXTENSIONS = (*IMAGE_EXTENSIONS, *SLIDE_EXTENSIONS)
MAX_PATCH_SIDE, MAX_TILED_PATCH_SIDE = 1024, 512
NODE_PATTERN = r"(?i)^(.+?)[ _-]node[ _-]?\d+"  # as in Camelyon17: patient_004_node_2


def read_metastasis_cases(
    source: StrPath | None,
    patient_pattern: str | None = None,
    mpp: float | None = None,
    tumor_groups: Collection[str] | None = None,
    mask_value: int | None = None,
    classes: Sequence[str] | None = CLASSES,
    tumor_classes: Sequence[str] | None = None,
) -> list[dict]:
    """Read labeled slides and patches, as `read_cases` does.

    A ``label`` is the path of a polygon file or a mask, or a class. A slide's class is ``normal``, ``tumor``,
    ``itc``, ``micro`` or ``macro``. A case also has ``is_slide`` and the last five arguments.

    Args:
        source: a data list or directory. In a directory, polygon files and masks are matched to slides by file stem,
            and other files take their class from a directory name. A slide whose name starts with "normal" is normal.
        patient_pattern: see `read_cases`. By default, ``X_node_1`` belongs to the patient X.
        mpp: µm per pixel of the files that do not state it.
        tumor_groups: see `read_outlines`.
        mask_value: see `read_annotation`.
        classes: the classes of patches, polygons and mask values. None infers them from the labels of the patches.
        tumor_classes: see `find_tumor_classes`.
    """
    if source is None:
        return []
    check_mpp(mpp)
    source = Path(str(source)).absolute()
    collected = [case for case in collect_cases(source, None, EXTENSIONS) if "image" in case]
    if collected and all("patient" not in case and re.search(NODE_PATTERN, case["image"].name) for case in collected):
        patient_pattern = patient_pattern or NODE_PATTERN
    annotations = _index_annotations(source) if source.is_dir() else {}
    has_slides = source.is_dir() and any(
        "label" in case or _get_stem(case) in annotations or _is_slide_input(case["image"]) for case in collected
    )

    cases = read_cases(source, None if has_slides else "class", patient_pattern, EXTENSIONS)
    if classes is None:
        classes = infer_classes(case["label"] for case in cases if not (has_slides or _has_slide_label(case)))
    names = check_classes(classes)
    options = {"mpp": mpp, "tumor_groups": tumor_groups, "mask_value": mask_value, "classes": names}
    options["tumor_classes"] = find_tumor_classes(names, tumor_classes)

    def label_case(case: dict) -> dict | None:
        label = _find_label(case, source, annotations, names) if has_slides else _resolve_label(case, source, names)
        if isinstance(label, Path):
            check_single_scene(case["image"], label)
        is_slide_case = isinstance(label, Path) or is_whole_slide(case["image"])
        return {**case, **options, "is_slide": is_slide_case, "label": label} if label else None

    labeled_cases = [case for case in map_cases(label_case, cases, "Checking", source) if case]
    check_mask_value((case["label"] for case in labeled_cases), mask_value)
    return labeled_cases


def read_metastasis_inputs(
    sources: StrPath | Sequence[StrPath] | None,
    patient_pattern: str | None = None,
    mpp: float | None = None,
    output_dir: StrPath | None = None,
) -> list[dict]:
    """Return the cases of `read_inputs`, with ``is_slide`` and ``mpp``, and a ``patient`` for each slide.

    An incorrect patient would produce an incorrect stage, so no heuristic is used: the patient comes from the data
    list, from `patient_pattern` or from a name such as ``X_node_1``. Any other slide is a separate patient, or
    raises `InputError` if a data list gives the patients of other slides.
    """
    check_mpp(mpp)
    cases = [
        case for case in read_inputs(sources, EXTENSIONS, output_dir) if not case["image"].name.endswith("_heatmap.tif")
    ]
    for case in cases:
        case |= {"is_slide": _is_slide_input(case["image"]), "mpp": mpp}
    if cases_with_patient := [case for case in cases if "patient" in case]:
        assign_patients(cases_with_patient, None)  # merges spelling variants of a patient ID
    slides = [case for case in cases if case["is_slide"]]
    if patient_pattern:
        for case in slides:
            case["patient"] = guess_patients([case["image"]], patient_pattern)[0][0]
    else:
        _assign_slide_patients(slides)
    return cases


def _assign_slide_patients(slides: list[dict]) -> None:
    """Set the ``patient`` of the `slides` that no data list gives one. An ambiguous patient raises `InputError`."""
    # A patient's nodes may be in several directories, so the stems are used instead of the output names.
    stems = unique_stems([case["image"] for case in slides])
    matches = [re.search(NODE_PATTERN, stem) for stem in stems]
    listed_patients = {case["patient"].casefold(): case["patient"] for case in slides if "patient" in case}
    patients = defaultdict(set, {key: {patient} for key, patient in listed_patients.items()})
    for case, match in zip(slides, matches, strict=True):
        if match and "patient" in case:
            patients[match[1].casefold()].add(case["patient"])
    errors = []
    for case, stem, match in zip(slides, stems, matches, strict=True):
        if "patient" in case:
            continue
        candidates = patients.setdefault(match[1].casefold(), set()) if match else set()
        if listed_patients and len(candidates) != 1:
            errors.append(f"{case['image']}: has no patient, while other slides have one; add it to the data list")
            continue
        if not candidates:
            candidates.add(match[1] if match else stem)
        (case["patient"],) = candidates
    if errors:
        raise InputError.from_faults("the inputs", errors)


def is_whole_slide(path: Path) -> bool:
    """Return whether `path` gets a heatmap: a slide format, an image over 1024 px, or a tiled TIFF over 512 px."""
    if is_slide(path):
        return True
    with reading(path, "an image"):
        if split_extension(path)[1] in TIFF_EXTENSIONS:
            with tifffile.TiffFile(path) as file:
                page = file.pages.first
                limit = MAX_TILED_PATCH_SIDE if page.is_tiled else MAX_PATCH_SIDE
                return max(page.imagelength, page.imagewidth) > limit
        with Image.open(path) as image:
            return max(image.size) > MAX_PATCH_SIDE


def _is_slide_input(path: Path) -> bool:
    """Call `is_whole_slide`, deferring read errors until the case is processed.

    An unreadable TIFF is treated as a slide, so that its patient is not staged.
    """
    try:
        return is_whole_slide(path)
    except InputError:
        return split_extension(path)[1] in TIFF_EXTENSIONS


def _has_slide_label(case: dict) -> bool:
    """Return whether the ``label`` of `case` names an annotation file or describes a whole slide."""
    return case["label"].lower().endswith((*EXTENSIONS, *POLYGON_EXTENSIONS)) or _is_slide_input(case["image"])


def _parse_label(case: dict, text: str, classes: Sequence[str]) -> str | None:
    """Return the class that `text` spells: one of `classes` for a patch, and a diagnosis for a slide."""
    if _is_slide_input(case["image"]):
        return parse_class(text)
    name = parse_class(text, classes)
    return "tumor" if name in LESION_CLASSES and name not in classes else name


def _get_stem(case: dict) -> str:
    stem = case["image"].name if case["image"].is_dir() else split_extension(case["image"])[0]  # a DICOM slide's UID
    return stem.casefold().removesuffix(".ome")


def _index_annotations(directory: Path) -> dict[str, list[Path]]:
    annotations = defaultdict(list)
    for path in visible_files(directory):
        if path.suffix.lower() in POLYGON_EXTENSIONS:
            stem = path.stem.casefold()
            if split_extension(stem)[1] in EXTENSIONS:  # QuPath exports x.svs.geojson
                stem = split_extension(stem)[0]
            annotations[re.sub(r"[ _.-](annotations?|outlines?)$", "", stem).removesuffix(".ome")].append(path)
    return annotations


def _resolve_label(case: dict, source: Path, classes: Sequence[str]) -> Any:
    if name := _parse_label(case, case["label"], classes):
        return name
    if not source.is_dir() and (path := locate_listed_file(case["label"], source.parent)).is_file():
        return path
    raise InputError(
        f"{case['image']}: label '{case['label']}' is neither a file nor a class; expected {', '.join(classes)}, "
        "or for a slide normal, tumor, itc, micro or macro. To train other classes, list them in the setting classes"
    )


def _find_label(case: dict, directory: Path, annotations: dict[str, list[Path]], classes: Sequence[str]) -> Any:
    image, candidates = case["image"], annotations.get(_get_stem(case), [])
    candidates = [path for path in candidates if path.parent == image.parent] or candidates
    if len(candidates) > 1:
        raise InputError(f"{image}: ambiguous annotations {candidates[0]} and {candidates[1]}; use a data list")
    if candidates or "label" in case:
        return candidates[0] if candidates else check_single_label(case)["label"]
    names = [name for name in image.relative_to(directory).parts[:-1] if not name.isdigit()]  # may be patient IDs
    if name := next(filter(None, (_parse_label(case, name, classes) for name in names)), None):
        return name
    if _get_stem(case).startswith("normal"):
        return "normal"
    if case.get("split") == "test":
        return None
    raise InputError(f"{image}: no annotation file or mask; move a tumor-free slide to a directory named 'normal'")
