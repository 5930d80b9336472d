"""Derive a training plan from spectra: the classes, the m/z axis, the peak width and the reference peaks."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.data.datalist.cases import map_cases
from monai_ext.data.datasets.lazy_spectra import LazySpectra
from monai_ext.data.datasets.spectra import BINARY_LABELS, UNLABELED, get_class_indices
from monai_ext.data.planning.fingerprint import log_plan, parse_numbers
from monai_ext.data.planning.spectra_axis import POWERS, MassAxis, warp_mz
from monai_ext.data.planning.spectra_fit import fit_calibration, fit_expected_peaks, fit_pattern
from monai_ext.data.planning.spectra_reference import SpectrumReference
from monai_ext.data.readers.masks import MAX_CLASSES, STRAY_PIXELS, are_one_class
from monai_ext.data.readers.spectra.labels import normalize_label
from monai_ext.data.readers.spectra.source import open_spectra, sample_indices, sample_mz
from monai_ext.utils.errors import InputError

__all__ = ["plan_spectra_training"]

logger = logging.getLogger(__name__)

EXAMPLE_AXIS = {"low": 700.0, "high": 3200.0, "bins": 27_286, "power": 0.5}
MAX_DEFAULT_BINS, DEFAULT_PEAK_LIST_BINS, MAX_LISTED_PEAKS = 2**16, 2**15, 2**14
MIN_COMMON_RANGE, MIN_COMMON_PEAKS, MAX_DENSE_BINS_PER_POINT = 0.8, 0.5, 1.2
MARGIN_PEAKS, MARGIN_FRACTION = 2, 0.005
SAMPLED_CASES, SAMPLED_PIXELS, MEASURED_PEAKS = 16, 8, 50
MAX_REFERENCE_CASES, MAX_REFERENCE_SPECTRA, MAX_REFERENCE_VALUES = 128, 256, 2**24
MIN_CENTROID_WIDTH = 3  # recalibrated centroids still scatter into adjacent bins
RARE_VALUE_FRACTION = 0.02
L1_NOISE_FACTOR = 0.6
BASELINE_WINDOWS, MIN_WINDOW_PEAKS = 50, 20


def plan_spectra_training(
    cases: Sequence[dict],
    train: Sequence[dict],
    mz_range: Sequence[float] | None = None,
    bins: int | None = None,
    class_names: Sequence[str] | None = None,
    zero_is_class: bool | None = None,
    earlier: Mapping[str, Any] | None = None,
    recalibrate: bool = False,
) -> dict[str, Any]:
    """Return the plan that a run stores, as JSON values, after validating all cases against it.

    Args:
        cases: the result of `read_spectra_cases`.
        train: the training subset of `cases`. If empty, an example plan is returned so that a config can be checked.
        mz_range: the lowest and highest m/z. Defaults to the range that all files cover.
        bins: the number of bins. Defaults to the files' resolution, up to 65,536. For peak lists, it defaults to the
            peaks that all files share, or else to 32,768 bins of equal width in ppm.
        class_names: a name for each label, in the sorted order of the labels.
        zero_is_class: whether a mask value of 0 is a class instead of marking unlabeled pixels. Defaults to true if the
            masks have exactly one other value.
        earlier: the plan of the run being fine-tuned, whose axis and calibration are retained.
        recalibrate: whether the plan's ``reference`` includes the peaks that spectra are recalibrated to.
    """
    if not train:
        return _build_plan(["normal", "tumor"], None, MassAxis(**EXAMPLE_AXIS), True, 4, 100)  # type: ignore[arg-type]
    used = [case for case in cases if case.get("split") != "test"]
    labels = _choose_labels(used, train, zero_is_class)
    profile = train[0]["facts"]["profile"]
    polarity = check_alike(used)
    if earlier and "axis" in earlier:
        if mz_range is not None or bins is not None:
            raise InputError("mz_range and bins have no effect with --init, whose m/z axis is kept")
        if earlier["labels"] != labels:
            logger.warning(
                "The classes %s are initialized from the weights of %s, in that order.", labels, earlier["labels"]
            )
        axis, width = MassAxis.of(earlier["axis"]), earlier["peak_width"]
    else:
        axis, width = choose_axis(list({case["image"]: case for case in used}.values()), profile, mz_range, bins), None

    earlier_reference = (earlier or {}).get("reference") or {}
    inherited = {"calibration": earlier_reference.get("calibration") if recalibrate else None}

    def count_labeled(case: dict) -> int:
        _open_case(case, axis, inherited)  # raises InputError if the file does not cover the axis
        return int((get_class_indices(case, labels) != UNLABELED).sum())

    counts = dict(zip((case["name"] for case in used), map_cases(count_labeled, used, "Checking"), strict=True))
    reference = _fit_reference(train, labels, axis, profile, inherited, recalibrate)
    reference["polarity"] = polarity
    sampled = [train[index] for index in sample_indices(len(train), SAMPLED_CASES)]
    min_width = MIN_CENTROID_WIDTH if reference["calibration"] and not profile else 1
    width = width or (1 if axis.peaks else max(min_width, _estimate_peak_width(sampled, axis, reference)))
    # Spectra of one patient are correlated, so use the geometric mean of the spectrum and patient counts.
    effective_count = (sum(counts[case["name"]] for case in train) * len({case["patient"] for case in train})) ** 0.5
    plan = _build_plan(labels, class_names, axis, profile, width, effective_count) | {"reference": reference}
    axis_summary = (
        f"{len(axis)} {'peaks' if axis.peaks else 'bins'} from m/z {axis.centres[0]:.6g} to {axis.centres[-1]:.6g}"
    )
    log_plan({"classes": plan["classes"], "axis": axis_summary, "peak width in bins": width})
    return plan


def check_alike(cases: Sequence[dict]) -> str | None:
    """Raise `InputError` if `cases` mix profiles with peak lists, or polarities. Return the polarity, if declared."""
    files = {case["facts"]["profile"]: case["image"] for case in reversed(cases)}
    if len(files) > 1:
        raise InputError(
            f"{files[True]}: contains profile spectra, but {files[False]} contains peak lists; all files must have the "
            "same spectrum type"
        )
    files = {case["facts"]["polarity"]: case["image"] for case in reversed(cases) if case["facts"]["polarity"]}
    if len(files) > 1:
        raise InputError(
            f"{files['negative']}: was measured in negative ion mode, but {files['positive']} in positive mode; all "
            "files must have the same polarity"
        )
    return next(iter(files), None)


def _open_case(
    case: dict, axis: MassAxis, reference: Mapping[str, Any], pixels: np.ndarray | None = None
) -> LazySpectra:
    """Open the `pixels` of `case`, recalibrated if `reference` has a calibration."""
    calibration = SpectrumReference({"calibration": reference["calibration"]})
    return LazySpectra(open_spectra(case["image"]), axis, indices=pixels, reference=calibration)


def _fit_reference(
    train: Sequence[dict], labels: list[str], axis: MassAxis, profile: bool, inherited: dict, recalibrate: bool
) -> dict[str, Any]:
    """Return the stored form of a `SpectrumReference`, from a sample of each class in each of some `train` cases."""
    groups = [
        (case_index, label, case["pixels"][classes == label])
        for case_index, case in enumerate(train)
        for classes in [get_class_indices(case, labels)]
        for label in np.unique(classes[classes != UNLABELED]).tolist()
    ]
    spectrum_limit = min(MAX_REFERENCE_SPECTRA, MAX_REFERENCE_VALUES // len(axis))
    group_limit = max(1, min(MAX_REFERENCE_CASES, spectrum_limit) // len(labels))
    by_class = [[group for group in groups if group[1] == label] for label in range(len(labels))]
    groups = [members[index] for members in by_class for index in sample_indices(len(members), group_limit)]
    samples = [
        (train[case_index], pixels[sample_indices(len(pixels), max(1, spectrum_limit // len(groups)))])
        for case_index, _, pixels in groups
    ]
    cases, classes = np.repeat([group[:2] for group in groups], [len(pixels) for _, pixels in samples], 0).T

    def read_sample() -> np.ndarray:
        return np.concatenate(
            [_open_case(case, axis, reference, pixels).resampled(slice(None)) for case, pixels in samples]
        )

    reference = dict(inherited)
    rows = read_sample()
    if not (has_signal := rows.any(1)).any():
        return reference
    if (
        recalibrate
        and not reference["calibration"]
        and (calibration := fit_calibration(rows[has_signal], axis, profile))
    ):
        reference["calibration"] = calibration.to_dict()
        rows = read_sample()
    rows, cases, classes = rows[has_signal], cases[has_signal], classes[has_signal]
    expected_peaks = None if profile else fit_expected_peaks(rows, classes, cases, axis)
    return reference | {"pattern": fit_pattern(rows, classes, axis, profile), "expected_peaks": expected_peaks}


def _build_plan(
    labels: list[str], names: Sequence[str] | None, axis: MassAxis, profile: bool, width: int, effective_count: float
) -> dict[str, Any]:
    if names is not None and not (isinstance(names, list | tuple) and len(names) == len(set(names)) == len(labels)):
        raise InputError(f"class_names must list one name for each of the labels {labels}, got {names!r}")
    window = max(len(axis) // BASELINE_WINDOWS, MIN_WINDOW_PEAKS * width) if profile else None
    classes = {"classes": list(map(str, names or labels)), "labels": labels}
    # The L1 weight must exceed the gradient of an uninformative peak, so it scales with that gradient's std.
    l1 = round(L1_NOISE_FACTOR * (len(labels) - 1) ** 0.5 / len(labels) / effective_count**0.5, 5)
    sizes = {"peak_width": width, "baseline_window": window, "l1": l1}
    return {**classes, "axis": axis.to_dict(), "profile": profile, **sizes}


def _choose_labels(cases: Sequence[dict], train: Sequence[dict], zero_is_class: bool | None) -> list[str]:
    """Return the sorted labels, using the most frequent spelling of each class."""
    masks = [case for case in cases if case.get("has_mask")]
    spellings = Counter(
        name for case in cases if not case.get("has_mask") for name in set(case["pixel_labels"].tolist())
    )
    labels = {normalize_label(name): name for name, _ in reversed(spellings.most_common())}
    if masks and (text_labels := sorted(name for key, name in labels.items() if not key.isdecimal())):
        raise InputError(
            f"{masks[0]['label_file']}: is a numeric mask, but other labels are names such as {text_labels[0]!r}; "
            "replace those with mask values, and name the classes with class_names"
        )
    labels |= {name: name for name in _find_mask_classes(masks)}
    if masks and "0" in labels and not (len(labels) <= 2 if zero_is_class is None else zero_is_class):
        logger.info("Treating mask value 0 as unlabeled. If it is a class, set zero_is_class=true.")
        del labels["0"]
    if not 2 <= len(labels) <= MAX_CLASSES:
        examples = ", ".join(sorted(labels.values())[:3])
        raise InputError(
            f"training requires 2 to {MAX_CLASSES} classes, but the labels have {len(labels)} ({examples})"
        )
    trained = {normalize_label(name) for case in train for name in np.unique(case["pixel_labels"]).tolist()}
    trained |= {"1"} if masks and trained & BINARY_LABELS else set()
    if missing := sorted(labels.keys() - trained):
        raise InputError(f"no training patient has the class {labels[missing[0]]!r}; add more patients of that class")
    return [labels[key] for key in sorted(labels, key=lambda key: key.zfill(20) if key.isdecimal() else key)]


def _find_mask_classes(masks: Sequence[dict]) -> set[str]:
    """Return the mask values that are classes. Rare values are excluded, and 1 and 255 in binary masks are merged."""
    counts = [Counter(case["pixel_labels"].tolist()) for case in masks]
    total = sum(counts, Counter())
    rare_count = min(STRAY_PIXELS, max(1, RARE_VALUE_FRACTION * (total.total() - total["0"])))
    values = {value for value, count in total.items() if count > rare_count}
    if (foreground := values - {"0"}) and are_one_class(foreground, counts, BINARY_LABELS):
        return values - BINARY_LABELS | {"1"}
    return values


def choose_axis(files: Sequence[dict], profile: bool, mz_range: Sequence[float] | None, bins: int | None) -> MassAxis:
    """Return the axis for `files`, cases with ``image`` and ``facts``. See `plan_spectra_training`."""
    sources = [open_spectra(files[index]["image"]) for index in sample_indices(len(files), SAMPLED_CASES)]
    low, high = (0, np.inf) if mz_range is None else parse_numbers("mz_range", mz_range, 2)
    arrays = _crop_mz([mz[mz > 0] for source in sources for mz in sample_mz(source)], low, high, files)
    typical, power, step = sorted(arrays, key=len)[len(arrays) // 2], 0.0, None
    lows, highs = np.array([case["facts"]["range"] for case in files]).T
    if profile:
        power = min(POWERS, key=lambda power: _compute_spacing_variation(typical, power))
        step = np.median(np.diff(warp_mz(typical, power)))
        if np.ptp(warp_mz(typical, power)) / abs(step) <= MAX_DENSE_BINS_PER_POINT * len(
            typical
        ):  # zeros are not omitted
            if mz_range is None:
                if highs.min() - lows.max() < MIN_COMMON_RANGE * np.median(highs - lows):
                    raise _create_range_error(files, lows, highs)
                common = _crop_mz(arrays, lows.max(), highs.min(), files)
                typical = sorted(common, key=len)[len(common) // 2]
            return MassAxis(typical[0], typical[-1], bins or min(len(typical), MAX_DEFAULT_BINS), power)
    elif bins is None and len(typical) <= MAX_LISTED_PEAKS and all(map(MassAxis.of_peaks(typical).matches, arrays)):
        return MassAxis.of_peaks(typical)

    # If zeros are omitted, only a file's outermost peaks indicate the measured range. The axis therefore ends inside
    # the range of every file, with a margin of a few peaks so that new files also cover it.
    peaks, margin = np.sort(np.concatenate(arrays)), max(MARGIN_FRACTION, MARGIN_PEAKS / len(typical))
    first, last = np.searchsorted(peaks, lows.max()) / len(peaks), np.searchsorted(peaks, highs.min()) / len(peaks)
    if mz_range is not None:
        needed = np.quantile(peaks, [min(first + margin, 0.1), max(last - margin, 0.9)]).tolist()
        low = low if low > 0 else peaks[0]
    elif last - first < MIN_COMMON_PEAKS:
        raise _create_range_error(files, lows, highs)
    else:
        margin = min(margin, (last - first) / 8)
        needed = low, high = np.quantile(peaks, [first + margin, last - margin]).clip(lows.max(), highs.min()).tolist()
    count = DEFAULT_PEAK_LIST_BINS if step is None else round((warp_mz(high, power) - warp_mz(low, power)) / step) + 1
    return MassAxis(low, high, bins or min(count, MAX_DEFAULT_BINS), power, needed=needed)


def _crop_mz(arrays: Sequence[np.ndarray], low: float, high: float, files: Sequence[dict]) -> list[np.ndarray]:
    if not (parts := [part for mz in arrays if len(part := mz[(mz >= low) & (mz <= high)]) > 1]):
        raise InputError(f"{files[0]['image']}: has no spectrum with two m/z values between {low:.6g} and {high:.6g}")
    return parts


def _create_range_error(files: Sequence[dict], lows: np.ndarray, highs: np.ndarray) -> InputError:
    index = int(np.maximum(lows - np.median(lows), np.median(highs) - highs).argmax())
    return InputError(
        f"{files[index]['image']}: its m/z range, {lows[index]:.6g} to {highs[index]:.6g}, is far from the median, "
        f"{np.median(lows):.6g} to {np.median(highs):.6g}; exclude the file, or set mz_range"
    )


def _compute_spacing_variation(mz: np.ndarray, power: float) -> float:
    """Return the std of the logarithm of the median step, over the quarters of the warped `mz`."""
    mz = mz[:: 8 if len(mz) > 1024 else 1]  # longer steps reduce the effect of rounding
    parts = np.array_split(np.diff(warp_mz(mz, power)), min(4, len(mz) - 1))
    return float(np.std(np.log([abs(np.median(part)) + 1e-300 for part in parts])))


def _estimate_peak_width(cases: Sequence[dict], axis: MassAxis, reference: Mapping[str, Any]) -> int:
    """Return the median FWHM in bins of the mean spectrum's most prominent peaks, including any remaining drift."""
    from scipy import signal

    total = np.zeros(len(axis))
    for case in cases:
        pixels = case["pixels"][sample_indices(len(case["pixels"]), SAMPLED_PIXELS)]
        mean = _open_case(case, axis, reference, pixels).resampled(slice(None)).mean(0)
        total += mean / (np.abs(mean).sum() or 1)
    peaks, properties = signal.find_peaks(total, prominence=0, wlen=max(3, len(axis) // BASELINE_WINDOWS))
    most_prominent = np.argsort(-properties["prominences"])[:MEASURED_PEAKS]
    bases = tuple(properties[key][most_prominent] for key in ("prominences", "left_bases", "right_bases"))
    widths = signal.peak_widths(total, peaks[most_prominent], prominence_data=bases)[0]
    return max(1, round(float(np.median(widths)))) if len(widths) else 1
