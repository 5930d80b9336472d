"""The classes of a segmentation model, and how they correspond to the user's mask values, names and colors."""

import colorsys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from monai_ext.data.readers.mask_values import format_mask_value, pack_color, replace_values, unpack_color
from monai_ext.data.readers.masks import BINARY_VALUES, LabelMap, LabelSource, list_label_files
from monai_ext.data.readers.segments import (
    Color,
    Segment,
    Selection,
    normalize_segment_name,
    paint_segments,
    parse_selection,
    select_segments,
    unite_segments_by_name,
)
from monai_ext.utils.errors import InputError

IGNORE_INDEX = -1
GOLDEN_RATIO = 0.618034  # as a hue step, it keeps consecutive classes apart


@dataclass(frozen=True)
class ClassTable:
    """The entries of a plan that describe its classes. Class 0 is the background.

    Attributes:
        label_values: the mask values of classes 1, 2, ..., or None if every nonzero value is class 1.
        classes: the class names, background first, if they are known.
        label_colors: the RGB color of each class, background first, where the training masks had one.
        segment_names: the segment names of classes 1, 2, ..., if the training masks had named segments.
        ignore_values: the mask values of unlabeled voxels.
        mask_format: ``slicer``, ``palette`` or ``rgb`` if the training masks had that encoding.
    """

    label_values: Sequence[int] | None = (1,)
    classes: Sequence[str] = ()
    label_colors: Sequence[Sequence[int] | None] | None = None
    segment_names: Sequence[str] | None = None
    ignore_values: Sequence[int] | None = None
    mask_format: str | None = None

    @classmethod
    def from_plan(cls, plan: Mapping[str, Any]) -> "ClassTable":
        """Create the table from the entries that `plan` has."""
        return cls(**{field.name: plan[field.name] for field in fields(cls) if field.name in plan})

    @property
    def output_values(self) -> list[int]:
        """The value that a prediction has for each class, background first."""
        return [0, *(self.label_values or [1])]

    def list_colors(self) -> list[Color]:
        """List the color of each class, background first: that of the training masks, or else a generated one."""
        colors = []
        for index in range(len(self.output_values)):
            generated = colorsys.hsv_to_rgb((index - 1) * GOLDEN_RATIO % 1, 0.7, 230 if index else 0)
            red, green, blue = map(round, (self.label_colors and self.label_colors[index]) or generated)
            colors.append((red, green, blue))
        return colors

    def encode_label(
        self,
        label: LabelMap | list[Segment],
        size: Sequence[int],
        source: LabelSource,
        selection: Selection | None = None,
        schema: Mapping[str, Any] | None = None,
    ) -> np.ndarray:
        """Convert `label` to class indices: uint8, or int16 with `IGNORE_INDEX` or more than 256 classes.

        Args:
            label: the result of `read_label`.
            size: the size of the image.
            source: the label's files, for error messages.
            selection: the ``segments`` setting.
            schema: the case's ``label_schema``.
        """
        is_wide = len(self.output_values) > 256 or list_ignored_values(self.ignore_values, schema)
        dtype = np.int16 if is_wide else np.uint8
        if isinstance(label, LabelMap):
            return replace_values(label.values, self.map_values(label.counts, label.palette, source, schema), dtype)
        selected = select_segments(label, None if selection is None else self._complete_selection(selection))
        segments = [part for part in unite_segments_by_name(selected) if part.voxel_count]
        indices = self.map_segments({part.name: part.value for part in segments}, source)
        segments = [part for part in segments if part.name in indices]
        return paint_segments(segments, [indices[part.name] for part in segments], size).astype(dtype, copy=False)

    def _complete_selection(self, selection: Selection) -> Selection:
        """Add the classes that `selection` omits, which would otherwise be scored as background."""
        patterns, by_name = parse_selection(selection), self._index_classes_by_name()
        selected = {by_name.get(normalize_segment_name(name)) for name in patterns}
        names = enumerate(self.segment_names or self.classes[1:], 1)
        return patterns | {name: [name] for index, name in names if index not in selected and self.label_values}

    def _index_classes_by_name(self) -> dict[str, int]:
        return {
            normalize_segment_name(name): index
            for names in (self.classes[1:], self.segment_names or ())
            for index, name in enumerate(names, 1)
        }

    def map_values(
        self,
        counts: Mapping[int, int],
        palette: Mapping[int, int],
        source: LabelSource,
        schema: Mapping[str, Any] | None = None,
    ) -> dict[int, int]:
        """Map each value of a label map, given its pixel `counts` and its `palette`, to a class or `IGNORE_INDEX`."""
        ignored = dict.fromkeys(counts.keys() & list_ignored_values(self.ignore_values, schema), IGNORE_INDEX)
        values = [value for value in counts if value not in ignored]
        if self.label_values is None:
            return dict.fromkeys(values, 1) | ignored
        by_value = {value: index for index, value in enumerate(self.label_values, 1)}
        by_color = self._index_classes_by_color()
        if (palette or self.mask_format == "palette") and all(palette.get(key, key) in by_color for key in values):
            return {value: by_color[palette.get(value, value)] for value in values} | ignored
        by_name = self._index_classes_by_name()
        for value, name in get_value_names(schema).items():  # another data set may number the same classes otherwise
            if normalize_segment_name(name) in by_name:
                by_value[value] = by_name[normalize_segment_name(name)]
        if len(self.label_values) == len(values) == 1 and values[0] in BINARY_VALUES:
            by_value[values[0]] = 1
        if unknown := [value for value in values if value not in by_value]:
            raise InputError(
                f"{list_label_files(source)[0]}: unknown mask value {format_mask_value(unknown[0])} in "
                f"{counts[unknown[0]]} pixels; the model's label values are "
                f"{', '.join(map(format_mask_value, self.label_values))}"
            )
        return {value: by_value[value] for value in values} | ignored

    def _index_classes_by_color(self) -> dict[int, int]:
        """A palette's indices may differ between files, so a color that identifies a class takes precedence."""
        if self.mask_format != "palette":
            return {value: index for index, value in enumerate(self.output_values) if index}
        colors = [pack_color(color) for color in self.list_colors()]
        return {color: index for index, color in enumerate(colors) if index} if len(set(colors)) == len(colors) else {}

    def map_segments(self, values: Mapping[str, int], source: LabelSource) -> dict[str, int]:
        """Map the names of a file's nonempty segments to classes. `values` has the file's number for each name.

        A segment that is no class is omitted, unless a class is missing from the file and may be that segment.
        """
        if self.label_values is None:
            return dict.fromkeys(values, 1)
        by_name = self._index_classes_by_name()
        indices = {name: by_name[key] for name in values if (key := normalize_segment_name(name)) in by_name}
        if len(indices) == len(values) or len(set(indices.values())) == len(self.label_values):
            return indices
        if not self.segment_names:  # the model was trained on label maps
            if len(self.label_values) == len(values) == 1:
                return dict.fromkeys(values, 1)
            has_names = any(not name.startswith("label_") for name in self.classes[1:])
            is_numbered = all(name.startswith("label_") for name in values)
            if (is_numbered or not has_names) and len(set(values.values())) == len(values):
                by_value = self.map_values(dict.fromkeys(values.values(), 1), {}, source)
                return {name: by_value[value] for name, value in values.items()}
        unknown = ", ".join(repr(name) for name in values if name not in indices)
        expected = ", ".join(self.segment_names or self.classes[1:] or map(str, self.label_values))
        raise InputError(
            f"{list_label_files(source)[0]}: segments {unknown} match none of the model's classes ({expected}); "
            "select or rename them with the setting segments"
        )

    def convert_to_values(self, classes: np.ndarray) -> np.ndarray:
        """Convert class indices to their label values, in the smallest dtype that holds every label value."""
        return np.array(self.output_values, np.min_scalar_type(max(self.output_values)))[classes]

    def convert_to_rgb(self, classes: np.ndarray) -> np.ndarray:
        """Convert (H, W) class indices to the (H, W, 3) colors that their label values encode."""
        return np.array([unpack_color(value) for value in self.output_values], np.uint8)[classes]


def list_ignored_values(setting: int | Sequence[int] | None, schema: Mapping[str, Any] | None = None) -> list[int]:
    """Combine the ``ignore_values`` `setting` with the ignore label of a case's ``label_schema``."""
    values: list[Any] = list(setting) if isinstance(setting, list | tuple) else [] if setting is None else [setting]
    if schema and schema.get("ignore") is not None:
        values.append(schema["ignore"])
    if not all(type(value) is int and value > 0 for value in values):
        raise InputError(f"ignore_values must list positive integers, got {values!r}")
    return sorted(set(values))


def list_schema_labels(schema: Mapping[str, Any] | None) -> dict[str, list[int]]:
    """Return the foreground values of each name in a ``label_schema``. A region has several."""
    labels = {}
    for name, entry in (schema["labels"] if schema else {}).items():
        values = {int(value) for value in (entry if isinstance(entry, list | tuple) else [entry])}
        if foreground := sorted(values - {0, *list_ignored_values(None, schema)}):
            labels[str(name)] = foreground
    return labels


def get_value_names(schema: Mapping[str, Any] | None) -> dict[int, str]:
    """Return the name of each foreground value that has its own entry in a ``label_schema``."""
    return {values[0]: name for name, values in list_schema_labels(schema).items() if len(values) == 1}
