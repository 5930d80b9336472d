"""``monai-ext normalize``"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo


def handle_normalize(
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Images, slides, directories or data lists.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="The output directory.")],
    method: Annotated[str, Option(help="macenko, reinhard, vahadane, khan, bejnordi, dcgmm, gan or vae.")] = "macenko",
    reference: Annotated[
        Path | None, Option(metavar="IMAGE", help="An image, or saved statistics, to match. Default: built-in.")
    ] = None,
    lossless: Annotated[bool, Option("--lossless", help="Write slides without JPEG compression.")] = False,
    resume: Annotated[bool, Option("--resume", help="Skip inputs that are already normalized alike.")] = False,
    device: Annotated[
        str, Option(help="cpu, cuda or cuda:N. auto selects a GPU, if available, for dcgmm, gan and vae.")
    ] = "auto",
) -> None:
    """Normalize the colors of H&E images and slides to a reference."""
    from monai_ext.data.writers.slide_pyramid import JPEG_QUALITY
    from monai_ext.inferers.stain.files import NUMPY_METHODS, make_normalizer, normalize_files

    quality = None if lossless else JPEG_QUALITY
    # The codecs dominate the time of these methods, so importing torch and initializing CUDA would only increase it.
    if method.lower() in NUMPY_METHODS and device in ("auto", "cpu"):
        written = normalize_files(NUMPY_METHODS[method.lower()](reference), inputs, output, quality, resume)
    else:
        from monai_ext.utils.devices import choose_device

        normalizer = make_normalizer(method, reference)
        written = normalize_files(normalizer, inputs, output, quality, resume, choose_device(device))
    echo(f"Wrote {len(written)} {'file' if len(written) == 1 else 'files'} to {output}")
