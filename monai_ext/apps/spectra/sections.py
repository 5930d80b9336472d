"""Find the sections to explore, and choose their m/z axis."""

from collections.abc import Sequence

from monai_ext.data import InputError, MassAxis, open_spectra, read_spectra_inputs
from monai_ext.data.planning.spectra import choose_axis
from monai_ext.data.readers.spectra.source import is_imzml, summarize_mz
from monai_ext.utils.files import StrPath

Sources = StrPath | Sequence[StrPath]

PEAK_LIST_BIN_PPM = 20.0
EDGE_MARGIN = 0.002  # keeps the outermost peaks inside the axis after recalibration


def read_sections(sources: Sources) -> list[dict]:
    """Return the imzML files among `sources`, as cases with ``image``, ``name`` and ``facts``."""
    cases = read_spectra_inputs(sources)
    if not (sections := [case for case in cases if is_imzml(case["image"])]):
        raise InputError(f"{cases[0]['image'] if cases else sources}: expected an .imzML file")
    for case in cases:  # a missing or unsupported file raises here
        case["facts"] = summarize_mz(open_spectra(case["image"]))
    return sections


def choose_section_axis(sections: Sequence[dict], bin_ppm: float | None = None) -> MassAxis:
    """Return the axis that training would choose, but for differing peak lists a finer one that includes every peak."""
    profile = sections[0]["facts"]["profile"]
    axis = choose_axis(sections, profile, None, None)
    if bin_ppm is None and (profile or axis.peaks):
        return axis
    low, high = axis.centres[[0, -1]]
    if not profile:
        low, high = (pick(mz for case in sections for mz in case["facts"]["range"]) for pick in (min, max))
        low, high = low * (1 - EDGE_MARGIN), high * (1 + EDGE_MARGIN)
    binned = MassAxis.of_ppm(low, high, PEAK_LIST_BIN_PPM if bin_ppm is None else bin_ppm)
    binned.needed = axis.needed or (None if profile else axis.centres[[0, -1]].tolist())
    return binned
