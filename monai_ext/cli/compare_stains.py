"""``monai-ext compare-stains``"""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from monai_ext.cli.bundles import Data, Output


def handle_compare_stains(
    data: Data,
    output: Output,
    reference: Annotated[Path, Option(metavar="IMAGE", help="The image whose colors are the target.")],
    method: Annotated[
        list[str] | None, Option(help="A method of 'normalize'. Repeat it for several. Default: all.")
    ] = None,
) -> None:
    """Score the stain normalizers on H&E tiles: color constancy, structure and time."""
    from monai_ext.apps import compare_normalizers

    rows = compare_normalizers(data, reference, output, method or ())["methods"]
    echo(f"{'method':10}{'SD nuclei':>11}{'SD eosin':>10}{'SSIM':>8}{'CPU ms':>9}")
    for row in rows:
        echo("{method:10}{nuclei_sd:11.4f}{eosin_sd:10.4f}{ssim:8.3f}{median_cpu_ms:9.1f}".format_map(row))
    echo(f"Report: {output / 'report.html'}")
