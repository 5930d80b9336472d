"""Measure each case's label, and derive a model's classes from the measurements."""

import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.data.class_table import ClassTable, get_value_names, list_ignored_values, list_schema_labels
from monai_ext.data.readers.mask_values import count_values, format_mask_value, is_color_value, unpack_color
from monai_ext.data.readers.masks import BINARY_VALUES, LabelMap, are_one_class, list_label_files, read_label
from monai_ext.data.readers.scans import Scan
from monai_ext.data.readers.segments import (
    Selection,
    count_overlaps,
    normalize_segment_name,
    paint_segments,
    parse_selection,
    select_segments,
    unite_segments_by_name,
)
from monai_ext.data.readers.slicer import read_slicer_fields
from monai_ext.utils.errors import InputError

logger = logging.getLogger(__name__)

MAX_CLASSES = 1024  # SliceDataset stores class indices as float16, which is exact up to 2048
RARE_PIXELS = 16
MIN_NESTED_FRACTION = 0.95
MAX_LISTED_NAMES = 40


def measure_label(
    case: Mapping[str, Any], scan: Scan, selection: Selection | None, ignore_values: Sequence[int] | None
) -> tuple[np.ndarray, dict[str, Any]]:
    """Read the label of `case`, and return its values, with ignored voxels as 0, and their statistics.

    Named segments are numbered from 1, and ``segments`` describes each number.
    """
    label = read_label(case["label"], scan)
    if isinstance(label, LabelMap):
        mask, ignored_values = label.values, list_ignored_values(ignore_values, case.get("label_schema"))
        counts = {value: count for value, count in label.counts.items() if value not in ignored_values}
        statistics = {"counts": counts, "has_background": not mask.all(), "palette": label.palette}
        if len(counts) < len(label.counts):
            is_ignored = np.isin(mask, ignored_values)
            mask, statistics["ignored_checksum"] = mask * ~is_ignored, zlib.crc32(np.packbits(is_ignored).data)
        return mask, statistics
    segments = [segment for segment in unite_segments_by_name(select_segments(label, selection)) if segment.voxel_count]
    mask = paint_segments(segments, range(1, len(segments) + 1), scan.values.shape[1:])
    counts = count_values(mask)
    is_disjoint = sum(counts.values()) == sum(segment.voxel_count for segment in segments)
    overlaps = [{} for _ in segments] if is_disjoint else count_overlaps(segments)
    return mask, {
        "counts": counts,
        "has_background": not mask.all(),
        "is_slicer_file": any(map(read_slicer_fields, list_label_files(case["label"]))),
        "available_names": [segment.name for segment in label],
        "segments": {
            number: {
                "name": segment.name,
                "value": int(segment.value),
                "color": segment.color and [int(level) for level in segment.color],
                "size": segment.voxel_count,
                "overlaps": {segments[index].name: count for index, count in overlaps[number - 1].items()},
            }
            for number, segment in enumerate(segments, 1)
        },
    }


def map_case_values(case: Mapping[str, Any], table: ClassTable) -> dict[int, int]:
    """Map the values of the mask that `measure_label` returned for `case` to the classes of `table`."""
    statistics = case["facts"]
    if "segments" not in statistics:
        return table.map_values(statistics["counts"], statistics["palette"], case["label"], case.get("label_schema"))
    segments = statistics["segments"]
    indices = table.map_segments({entry["name"]: entry["value"] for entry in segments.values()}, case["label"])
    return {number: indices[entry["name"]] for number, entry in segments.items()}


def plan_classes(
    cases: Sequence[dict],
    class_names: Sequence[str] | None,
    default_name: str,
    binary: bool = False,
    selection: Selection | None = None,
    ignore_values: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Choose the entries of `ClassTable`, and ``regions``: the unions of classes that are scored in their stead.

    With `binary` or without `cases` there is one foreground class. A single unnamed class is named `default_name`.
    """
    schema = _get_common_schema(cases)
    ignored_values = list_ignored_values(ignore_values, schema)
    named_cases = [case for case in cases if "segments" in case["facts"]]
    named_entries = _list_segment_classes(named_cases, selection) if cases else []
    entries: list[dict[str, Any]] = [{"value": 1}]
    mask_format, background_color = None, None
    if cases and not binary:
        value_cases = [case for case in cases if "segments" not in case["facts"]]
        entries, mask_format, background_color = _list_value_classes(value_cases, schema, ignored_values)
        entries = _combine_classes(named_entries, entries, value_cases)
    if any(case["facts"]["is_slicer_file"] for case in named_cases):
        mask_format = "slicer"
    if len(entries) > MAX_CLASSES:
        raise InputError(
            f"the masks have {len(entries)} classes, but at most {MAX_CLASSES} are supported; "
            "set binary=true if the values number instances"
        )
    values = [entry["value"] for entry in entries]
    default_names = [entry.get("name") or f"label_{format_mask_value(entry['value'])}" for entry in entries]
    if class_names is None or not entries:  # the caller rejects data whose masks are all empty
        class_names = [default_name] if len(entries) == 1 and "name" not in entries[0] else default_names
        declared_names = {f"label_{value}": name for value, name in get_value_names(schema).items()}
        class_names = [declared_names.get(name, name) for name in class_names]  # for the channels of one-hot masks
    if not isinstance(class_names, list | tuple) or not len(class_names) == len(set(class_names)) == len(values):
        expected = f"segments {default_names}" if named_entries and not binary else f"mask values {values}"
        raise InputError(f"class_names must list one name for each of the {expected}, got {class_names!r}")
    names, colors = list(map(str, class_names)), [background_color, *(entry.get("color") for entry in entries)]
    regions = None if binary else _find_nested_regions(entries, names) or _list_schema_regions(schema, values)
    return {
        "classes": ["background", *names],
        "label_values": None if binary else values,
        "label_colors": colors if any(colors) else None,
        "segment_names": default_names if named_entries and not binary else None,
        "ignore_values": ignored_values or None,
        "regions": regions,
        "mask_format": mask_format,
    }


def _get_common_schema(cases: Sequence[dict]) -> Mapping[str, Any] | None:
    described = [case for case in cases if case.get("label_schema")]
    for case in described[1:]:
        if any(case["label_schema"].get(key) != described[0]["label_schema"].get(key) for key in ("labels", "ignore")):
            raise InputError(
                f"{case['image']}: its data set declares other labels than that of {described[0]['image']}"
            )
    return described[0]["label_schema"] if described else None


def _list_value_classes(
    cases: Sequence[dict], schema: Mapping[str, Any] | None, ignored_values: Sequence[int]
) -> tuple[list[dict[str, Any]], str | None, list[int] | None]:
    """Return the classes of label maps, their ``mask_format``, and the color of their background."""
    statistics = [case["facts"] for case in cases]
    counts = [entry["counts"] for entry in statistics]
    palette = {index: color for entry in statistics for index, color in entry["palette"].items()}
    if not schema and _are_identified_by_color(statistics):
        counts, palette = [_count_colors(entry) for entry in statistics], {}
    total: Counter[int] = Counter()
    for case_counts in counts:
        total.update(case_counts)
    values, names = sorted(total), get_value_names(schema)
    declared = sorted(set().union(*list_schema_labels(schema).values()).difference(ignored_values))
    if len(declared) <= 1 and are_one_class(set(values), counts, BINARY_VALUES):
        values = values[:1]
        names = dict(zip(values, names.values(), strict=False))
    elif declared and cases:
        for case in cases:
            if undeclared := sorted(case["facts"]["counts"].keys() - set(declared)):
                raise InputError(
                    f"{list_label_files(case['label'])[0]}: has the mask value {format_mask_value(undeclared[0])}, "
                    f"but its data set declares only {declared}; add it to the labels, or to ignore_values"
                )
        values = declared
    elif rare := [format_mask_value(value) for value in values if total[value] <= RARE_PIXELS]:
        logger.warning(
            "Mask values %s have at most %d pixels each and are classes of their own. If they are annotation errors, "
            "list them in the setting ignore_values.",
            ", ".join(rare),
            RARE_PIXELS,
        )
    is_rgb = any(map(is_color_value, values)) and all(value < 256 or is_color_value(value) for value in values)
    colors = {value: value for value in values} if is_rgb else palette
    entries: list[dict[str, Any]] = [{"value": value} for value in values]
    for entry in entries:
        entry |= {"name": names[entry["value"]]} if entry["value"] in names else {}
        entry |= {"color": list(unpack_color(colors[entry["value"]]))} if entry["value"] in colors else {}
    mask_format = "rgb" if is_rgb else "palette" if palette and max(values, default=0) < 256 else None
    return entries, mask_format, list(unpack_color(palette[0])) if 0 in palette else None


def _count_colors(statistics: Mapping[str, Any]) -> Counter[int]:
    counts: Counter[int] = Counter()
    for value, count in statistics["counts"].items():
        counts[statistics["palette"].get(value, value)] += count
    return counts


def _are_identified_by_color(statistics: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether palette indices are arbitrary, as after a PNG optimizer, so that the colors are the labels."""
    pairs = [(value, entry["palette"][value]) for entry in statistics if entry["palette"] for value in entry["counts"]]
    indices, colors = {index for index, _ in pairs}, {color for _, color in pairs}
    other_values = {value for entry in statistics if not entry["palette"] for value in entry["counts"]}
    has_conflicts = len(set(pairs)) > len(indices) and len(colors) < len(pairs)  # random colors never repeat
    return has_conflicts or not other_values.isdisjoint(colors - indices)


def _list_segment_classes(cases: Sequence[dict], selection: Selection | None) -> list[dict[str, Any]]:
    """Return a class per segment name. It has a ``value`` only if every file numbers the classes alike."""
    groups: dict[str, list[dict]] = defaultdict(list)
    for case in cases:
        for segment in case["facts"]["segments"].values():
            groups[normalize_segment_name(segment["name"])].append(segment)
    file_values = {key: {segment["value"] for segment in group} for key, group in groups.items()}
    all_values = [value for values in file_values.values() for value in values]
    is_numbered_alike = len(set(all_values) - {0}) == len(all_values) == len(groups)
    keys = sorted(groups, key=lambda key: min(file_values[key]) if is_numbered_alike else key)
    if selection is not None:
        keys = list(dict.fromkeys(map(normalize_segment_name, parse_selection(selection))))
        if missing := [name for name in parse_selection(selection) if normalize_segment_name(name) not in groups]:
            available = sorted({name for case in cases for name in case["facts"]["available_names"]})
            listing = f"the names are {available[:MAX_LISTED_NAMES]}" if available else "the masks have no names"
            raise InputError(f"segments: no case has a nonempty segment for {missing[0]!r}; {listing}")
    entries = []
    for key in keys:
        group = groups[key]
        overlaps: Counter[str] = Counter()
        for segment in group:
            overlaps.update({normalize_segment_name(name): count for name, count in segment["overlaps"].items()})
        entries.append(
            {
                "name": Counter(segment["name"] for segment in group).most_common(1)[0][0],
                "value": group[0]["value"] if is_numbered_alike else None,
                "color": next((segment["color"] for segment in group if segment["color"]), None),
                "size": sum(segment["size"] for segment in group),
                "overlaps": overlaps,
            }
        )
    if entries:
        listing = ", ".join(f"{entry['name']} ({len(groups[key])})" for key, entry in zip(keys, entries, strict=True))
        logger.info("Segments matched by name, with their number of cases out of %d: %s.", len(cases), listing)
    return entries


def _combine_classes(
    named_entries: list[dict[str, Any]], value_entries: list[dict[str, Any]], value_cases: Sequence[dict]
) -> list[dict[str, Any]]:
    """Combine the classes of named segments with those of label maps, and number any that have no value."""
    if not named_entries:
        return value_entries
    values = {entry["value"] for entry in value_entries}
    if len(named_entries) == 1 and values.issubset(BINARY_VALUES) and len(values) == 1:
        return [named_entries[0] | {"value": min(values)}]
    if named_entries[0]["value"] is not None:
        named_values = {entry["value"] for entry in named_entries}
        return named_entries + [entry for entry in value_entries if entry["value"] not in named_values]
    if value_entries:
        raise InputError(
            f"{list_label_files(value_cases[0]['label'])[0]}: has no segment names, and the files that have names "
            "number them inconsistently, so its values are ambiguous; save all masks with segment names"
        )
    return [entry | {"value": value} for value, entry in enumerate(named_entries, 1)]


def _find_nested_regions(entries: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[dict[str, Any]] | None:
    """Extend each class by the segments that lie inside it, so that a liver is scored with its tumors, as drawn."""
    indices = {normalize_segment_name(entry.get("name")): index for index, entry in enumerate(entries, 1)}
    members = {index: {index} for index in range(1, len(entries) + 1)}
    for index, entry in enumerate(entries, 1):
        for outer_key, count in entry.get("overlaps", {}).items():
            if count >= MIN_NESTED_FRACTION * entry["size"]:
                members[indices[outer_key]].add(index)
    if all(len(classes) == 1 for classes in members.values()):
        return None
    return [{"name": name, "classes": sorted(classes)} for name, classes in zip(names, members.values(), strict=True)]


def _list_schema_regions(schema: Mapping[str, Any] | None, values: Sequence[int]) -> list[dict[str, Any]] | None:
    labels = list_schema_labels(schema)
    if all(len(region) == 1 for region in labels.values()):
        return None
    return [
        {"name": name, "classes": [index for index, value in enumerate(values, 1) if value in region]}
        for name, region in labels.items()
    ]
