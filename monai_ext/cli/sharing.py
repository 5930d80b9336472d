"""The commands that verify, export and publish a bundle."""

from pathlib import Path
from typing import Annotated

import typer

from monai_ext.cli.bundles import Bundle


def handle_verify(bundle: Bundle) -> None:
    """Run the model zoo's checks: files, metadata, configs, network, weights and TorchScript."""
    from monai_ext.bundle import verify_bundle

    outcomes = verify_bundle(bundle)
    for check, outcome in outcomes.items():
        print(f"{check}: {outcome}")
    if any(outcome.startswith("failed") for outcome in outcomes.values()):
        raise typer.Exit(1)


def handle_export(
    bundle: Bundle,
    file_format: Annotated[str, typer.Option("--format", help="torchscript, onnx, or pt2 for torch.export.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default in the run's models directory.")
    ] = None,
) -> None:
    """Export the trained network, and check it against PyTorch at other input sizes."""
    from monai_ext.bundle import export_bundle

    path, difference = export_bundle(bundle, file_format.lower(), output)
    print(f"Wrote {path}. It differs from PyTorch by at most {difference:.4%} of the largest output.")


def handle_publish(
    bundle: Bundle,
    repo: Annotated[str, typer.Argument(help="OWNER/NAME on Hugging Face, or a file NAME_v0.1.0.zip.")],
    version: Annotated[
        str | None, typer.Option(help="For example 0.2.0. By default the version in the metadata.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the Hugging Face repository public.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check and list the files.")] = False,
) -> None:
    """Publish the license, card, configs and weights: never data, reports, patient ids or paths."""
    from monai_ext.bundle import publish_bundle

    name, version, files, checksum = publish_bundle(bundle, repo, version, public, dry_run)
    for file, size in files.items():
        print(f"{size / 1000:>10,.1f} kB  {file}")
    if dry_run:
        print(f"These files would be published to {repo} as version {version}. Nothing was written or sent.")
    elif checksum:
        print(f"Wrote {repo}, with the SHA-1 {checksum}.")
    else:
        print(f"Published {repo} {version}, {'public' if public else 'private'}. To download it:")
        print(
            f"python -m monai.bundle download --name {name} --source huggingface_hub --repo {repo} --version {version}"
        )
