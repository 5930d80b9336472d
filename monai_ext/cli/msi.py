"""``monai-ext msi``: explore mass spectrometry images without labels."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from monai_ext.cli.bundles import Output

Sections = Annotated[list[Path], Argument(metavar="INPUT...", help="imzML files, directories or data lists.")]
MaxPeaks = Annotated[int, Option(help="The number of most prominent peaks to keep.")]
Snr = Annotated[float, Option(help="The lowest signal-to-noise ratio of a peak in the mean spectrum.")]
BinPpm = Annotated[float | None, Option(help="The bin width in ppm. By default a profile's own spacing, or 20.")]
Recalibrate = Annotated[bool, Option(help="Align the spectra to one another.")]


def handle_images(
    inputs: Sections,
    output: Output,
    mz: Annotated[list[float] | None, Option(help="The m/z of an ion image. Repeat it for several.")] = None,
    ppm: Annotated[float | None, Option(help="The tolerance on either side, in ppm. Default: 100.")] = None,
    dalton: Annotated[float | None, Option(help="The tolerance on either side, in m/z units.")] = None,
) -> None:
    """Write ion images, the total ion count image and the mean spectrum."""
    from monai_ext.apps import write_ion_images

    echo(f"Wrote {len(write_ion_images(inputs, output, mz or (), ppm, dalton))} files to {output}")


def handle_segment(
    inputs: Sections,
    output: Output,
    segments: Annotated[int, Option("--segments", "-k", help="The number of segments.")] = 4,
    radius: Annotated[float, Option(help="The width of a pixel's neighborhood; 0 ignores the positions.")] = 1.0,
    center_sections: Annotated[bool, Option("--center-sections", help="Subtract each file's mean.")] = False,
    max_peaks: MaxPeaks = 2000,
    snr: Snr = 6.0,
    bin_ppm: BinPpm = None,
    recalibrate: Recalibrate = True,
) -> None:
    """Segment sections without labels. Write the maps, each segment's top ions, and pixel tables for train."""
    from monai_ext.apps import segment_sections

    options = {"max_peaks": max_peaks, "snr": snr, "bin_ppm": bin_ppm, "recalibrate": recalibrate}
    result = segment_sections(inputs, output, segments, radius, center_sections, **options)
    for number in range(1, int(result.segments.max()) + 1):
        ions = [f"{row['mz']:.4f}" for row in result.ions if row["segment"] == f"segment_{number}"]
        echo(f"segment_{number}: {(result.segments == number).sum()} pixels; top ions: {', '.join(ions[:3]) or 'none'}")
    echo(f"Maps, pixel tables and ions: {output}")


def handle_export(
    inputs: Sections,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .h5ad file.")],
    max_peaks: MaxPeaks = 2000,
    snr: Snr = 6.0,
    bin_ppm: BinPpm = None,
    recalibrate: Recalibrate = True,
) -> None:
    """Export the peak matrix with its coordinates as AnnData."""
    from monai_ext.apps import export_anndata

    shape = export_anndata(inputs, output, max_peaks=max_peaks, snr=snr, bin_ppm=bin_ppm, recalibrate=recalibrate)
    echo(f"Wrote {shape[0]} pixels and {shape[1]} peaks to {output}")
