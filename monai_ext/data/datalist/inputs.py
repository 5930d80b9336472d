"""Expand the inputs of an inference job into cases."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from monai_ext.data.datalist.cases import collect_cases
from monai_ext.data.datalist.patient_columns import check_grouping_columns
from monai_ext.data.datalist.series import select_case_series
from monai_ext.data.readers.channel_files import group_channel_files_by_count
from monai_ext.data.readers.file_types import LIST_EXTENSIONS, SCAN_EXTENSIONS
from monai_ext.data.readers.slides.dicom import drop_repeated_slides
from monai_ext.data.readers.slides.lookup import accepts_slides
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath
from monai_ext.utils.paths import mirror_names

__all__ = ["read_inputs"]


def read_inputs(
    sources: StrPath | Sequence[StrPath] | None,
    extensions: Collection[str] = SCAN_EXTENSIONS,
    output_dir: StrPath | None = None,
    collect: Callable[[Path], list[dict]] | None = None,
    channel_files: int = 1,
    series: str | int | None = None,
) -> list[dict]:
    """Return the cases of files, directories and data lists.

    A case has ``image``, a unique ``name``, and the ``patient`` and ``lab`` that a list gives. A directory's masks,
    and ``x_pred`` if ``x`` exists, are skipped. A missing file is kept, so that it fails without stopping the others.
    The name mirrors the input tree, so it may contain slashes; see `mirror_names`.

    Args:
        sources: one path or several. None returns no cases.
        extensions: the extensions of the image files in a directory.
        output_dir: its files are skipped if it is inside a source directory.
        collect: returns the cases of one source, for images whose extension does not distinguish them from lists.
        channel_files: the number of files per volume, one for each channel. The first file represents the volume.
        series: selects among DICOM series or the images of a TIFF; see `read_scan`. Other series are skipped.
    """

    def collect_by_extension(path: Path) -> list[dict]:
        is_collection = path.is_dir() or path.suffix.lower() in LIST_EXTENSIONS
        return collect_cases(path, None, extensions) if is_collection else [{"image": path}]

    cases: dict[Path, dict] = {}
    source_by_image: dict[Path, Path] = {}
    for source in sources if isinstance(sources, list | tuple) else [] if sources is None else [sources]:
        path = Path(str(source)).absolute()
        output = Path(output_dir or path).resolve()
        contains_output = path.resolve() in output.parents
        collected = select_case_series((collect or collect_by_extension)(path), series)
        rows = [case.get("other_columns", {}) for case in collected]
        check_grouping_columns(path, rows, [case.get("patient", case.get("image")) for case in collected], False)
        for case in collected:
            if "image" not in case:
                raise InputError(case["error"])
            if contains_output and case["image"].parent.resolve().is_relative_to(output):
                continue
            fields = {
                name: case[name] for name in ("image", "patient", "lab", "channel_paths", "series") if name in case
            }
            cases.setdefault(case["image"].resolve(), fields)
            source_by_image.setdefault(case["image"], path)
    joined = group_channel_files_by_count(list(cases.values()), channel_files)
    joined = drop_repeated_slides(joined) if accepts_slides(extensions) else joined
    # A channel file may have been named in place of the first one.
    names = mirror_names({case["image"]: source_by_image.get(case["image"], case["image"]) for case in joined})
    return [{**case, "name": names[case["image"]]} for case in joined]
