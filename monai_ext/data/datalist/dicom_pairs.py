"""Pair each DICOM-SEG and RTSTRUCT of an export with the series that it references."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from monai_ext.data.datalist.roles import count_shared_parts, find_split
from monai_ext.data.readers.dicom.headers import LABEL_MODALITIES, PRODUCT_NAME, read_header
from monai_ext.data.readers.dicom.labels import check_distinct_segments, find_dicom_label_files
from monai_ext.data.readers.dicom.selection import filter_series
from monai_ext.data.readers.dicom.series import DicomSeries, list_dicom_series
from monai_ext.data.readers.file_types import is_dicom
from monai_ext.data.readers.masks import list_label_files
from monai_ext.utils.errors import InputError


def is_dicom_label(path: Path) -> bool:
    """Return whether `path` is a DICOM-SEG or an RTSTRUCT."""
    return is_dicom(path) and read_header(path).modality in LABEL_MODALITIES


def pair_dicom_labels(root: Path) -> tuple[list[dict], dict[Path, str]]:
    """Return a case for each labeled series under `root`, and the reason for each file that is skipped.

    A label without its series is an error if it leaves a patient's scans without any label.
    """
    series = list_dicom_series(root)
    scans = [item for item in filter_series(series, None) if item.content != "images" or len(item.files) == 1]
    scans_by_uid, scans_by_path = defaultdict(list), defaultdict(list)
    for scan in scans:
        scans_by_path[scan.path].append(scan)
        for uid in {scan.uid, scan.frame_of_reference_uid} - {""}:
            scans_by_uid[uid].append(scan)
    labels = [item for item in series if item.content == "labels"]
    predictions = [label for label in labels if label.headers[0].manufacturer == PRODUCT_NAME]
    predictions = predictions if len(predictions) < len(labels) else []
    skipped = {label.path: f"is a prediction of {PRODUCT_NAME}" for label in predictions}
    labels_by_scan: dict[DicomSeries | None, list[DicomSeries]] = defaultdict(list)
    for label in (label for label in labels if label.path not in skipped):
        candidates = [scan for uid in label.referenced_series for scan in scans_by_uid[uid]]
        labels_by_scan[_choose_scan(label, candidates)].append(label)
    # An anonymizer may renew the series' UID without updating the references to it.
    referenced_scans, unpaired = set(labels_by_scan), []
    for label in labels_by_scan.pop(None, []):
        candidates = scans_by_uid[label.frame_of_reference_uid]
        is_other_series = label.referenced_series and (len(candidates) > 1 or referenced_scans.intersection(candidates))
        if not is_other_series and (matching_scan := _choose_scan(label, candidates)):
            labels_by_scan[matching_scan].append(label)
        else:
            unpaired.append(label)
    cases = []
    for scan in filter(None, labels_by_scan):
        scan_labels = labels_by_scan[scan]
        # Archives publish both forms, and the SEG needs no rasterization.
        paths = [label.path for label in scan_labels if label.modality == "SEG"]
        paths = paths or [label.path for label in scan_labels]
        skipped |= {label.path: "a SEG references the same series" for label in scan_labels if label.path not in paths}
        case: dict = {"image": scan.path, "label": paths if paths[1:] else paths[0]}
        if scan.path.is_dir() and (len(scans_by_path[scan.path]) > 1 or scan.path != scan.files[0].parent):
            case["series"] = scan.uid
            unused = (other for other in scans_by_path[scan.path] if other not in labels_by_scan)
            skipped |= {other.files[0]: f"no label references {other}" for other in unused}
        try:
            check_distinct_segments(paths)
        except InputError as error:
            case["error"] = str(error)
        cases.append(case | find_split(scan.path.relative_to(root).parts))
    unlabeled_patients = {scan.patient_id for scan in scans} - {scan.patient_id for scan in labels_by_scan if scan}
    for label in unpaired:
        if cases and label.patient_id in unlabeled_patients:
            message = "references none of its patient's series; pair them in a data list, or remove the file"
            cases.append({"image": label.path, "label": label.path, "error": f"{label.path}: {message}"})
    return cases, skipped


def add_referenced_series(cases: Sequence[dict]) -> None:
    """Set the ``series`` of each listed case whose directory has several, to the one that its label references."""
    for case in cases:
        if "location" not in case or "error" in case or "label" not in case or not case["image"].is_dir():
            continue
        files = [file for path in list_label_files(case["label"]) for file in find_dicom_label_files(path)]
        referenced = {uid for file in files for uid in read_header(file).referenced_series}
        uids = {scan.uid for scan in filter_series(list_dicom_series(case["image"]), None)} if files else set()
        if len(uids) > 1 and len(uids & referenced) == 1:
            (case["series"],) = uids & referenced


def _choose_scan(label: DicomSeries, candidates: Sequence[DicomSeries]) -> DicomSeries | None:
    """Return the best of `candidates`, or None for a tie. An anonymizer may have given many series one UID."""
    ranks = [
        (
            scan.patient_id == label.patient_id,
            scan.frame_of_reference_uid == label.frame_of_reference_uid,
            count_shared_parts([scan.path.parts, label.path.parts]),
        )
        for scan in candidates
    ]
    return candidates[ranks.index(max(ranks))] if ranks and ranks.count(max(ranks)) == 1 else None
