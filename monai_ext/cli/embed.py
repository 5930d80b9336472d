"""``monai-ext embed``"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from monai_ext.cli.bundles import Device, Output


def handle_embed(
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Slides, directories or tables of slides.")],
    output: Output,
    encoder: Annotated[
        str, Option(help="A timm name, a Hugging Face id or a local model directory.")
    ] = "resnet50.a1_in1k",
    patch_size: Annotated[int | None, Option(help="In pixels. By default the encoder's input size.")] = None,
    model_mpp: Annotated[float | None, Option(help="µm per pixel. By default the encoder's own, or 0.5.")] = None,
    min_tissue: Annotated[float, Option(help="The minimum tissue fraction of a patch.")] = 0.1,
    batch_size: Annotated[int | None, Option(help="Patches per forward pass.")] = None,
    resume: Annotated[bool, Option("--resume", help="Skip slides that are already embedded.")] = False,
    device: Device = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="ID=VALUE", help="An encoder option, or mpp for slides that do not state theirs."),
    ] = None,
) -> None:
    """Write the patch features of slides to HDF5 files, as CLAM and TRIDENT read them."""
    from monai_ext.bundle import choose_device, parse_settings
    from monai_ext.inferers import SlideEmbedder, embed_slides
    from monai_ext.utils.packages import check_installed

    check_installed(["h5py"], "embed")  # before the encoder is downloaded
    options = parse_settings([f"name={encoder}", *(overrides or [])])
    slide_mpp, source = options.pop("mpp", None), options.pop("name")
    source = (source if isinstance(source, dict) else {"name": encoder}) | options
    embedder = SlideEmbedder(source, patch_size, model_mpp, min_tissue, batch_size, choose_device(device or "auto"))
    written = embed_slides(embedder, inputs, output, slide_mpp, resume)
    echo(f"Wrote {len(written)} {'file' if len(written) == 1 else 'files'} to {output}")
