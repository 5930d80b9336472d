"""Stain normalization of image and slide files."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from monai_ext import transforms
from monai_ext.data import InputError, claim_folder, is_slide, read_inputs
from monai_ext.data.identity.file_digests import compute_value_digest
from monai_ext.data.identity.pending import pending_cases
from monai_ext.data.identity.result_record import JobIdentity, record_results
from monai_ext.data.readers.color_images import write_image_like
from monai_ext.data.readers.images import IMAGE_EXTENSIONS
from monai_ext.data.readers.slides.lookup import SLIDE_EXTENSIONS
from monai_ext.data.writers.slide_pyramid import JPEG_QUALITY, MAX_THREAD_COUNT
from monai_ext.inferers.stain.slide import normalize_slide
from monai_ext.transforms.stain.classical_methods import MacenkoMethod, ReinhardMethod, VahadaneMethod
from monai_ext.transforms.stain.classwise_methods import BejnordiMethod, KhanMethod
from monai_ext.transforms.stain.method import Reference, StainMethod
from monai_ext.transforms.stain.rgb_array import RGBArray
from monai_ext.utils.arrays import move_to_host
from monai_ext.utils.distributed import gather_lists, is_local_index
from monai_ext.utils.errors import attempt_cases
from monai_ext.utils.files import StrPath
from monai_ext.utils.progress import create_progress_bar
from monai_ext.utils.threads import get_thread_count

if TYPE_CHECKING:
    import torch

__all__ = ["make_normalizer", "normalize_files"]

logger = logging.getLogger(__name__)
EXTENSIONS = (*IMAGE_EXTENSIONS, *SLIDE_EXTENSIONS)
METHODS = {
    "macenko": "MacenkoNormalize",
    "reinhard": "ReinhardNormalize",
    "vahadane": "VahadaneNormalize",
    "khan": "KhanNormalize",
    "bejnordi": "BejnordiNormalize",
    "dcgmm": "DCGMMNormalize",
    "gan": "GANNormalize",
    "vae": "VAENormalize",
}
# These give the same results as the transforms on the CPU, without the import of torch and MONAI.
NUMPY_METHODS = {
    method.method: method for method in (MacenkoMethod, ReinhardMethod, VahadaneMethod, KhanMethod, BejnordiMethod)
}


def make_normalizer(method: str, reference: Reference | None = None) -> "transforms.StainNormalizer":
    """Create the normalizer for `method`: macenko, reinhard, vahadane, khan, bejnordi, dcgmm, gan or vae."""
    if method.lower() not in METHODS:
        raise InputError(f"unknown method '{method}'; expected one of {', '.join(METHODS)}")
    return getattr(transforms, METHODS[method.lower()])(reference=reference)


def normalize_files(
    normalizer: StainMethod,
    inputs: StrPath | Sequence[StrPath],
    output_dir: StrPath,
    quality: int | None = JPEG_QUALITY,
    resume: bool = False,
    device: "torch.device | str" = "cpu",
) -> list[Path]:
    """Normalize images and slides. An image keeps its name and format; a slide becomes a pyramidal TIFF.

    An invalid file does not stop the others: one `InputError` lists all invalid files at the end.

    Args:
        normalizer: the stain normalizer to apply.
        inputs: paths of files, directories and data lists.
        output_dir: directory for the results, which mirrors the input tree. Existing files are never overwritten.
        quality: JPEG quality of slide tiles; None selects lossless compression.
        resume: skip inputs whose output exists and comes from the same content, method and reference.
        device: device for the color computation. Decoding and encoding run on the CPU.

    Returns:
        The paths of the written files.
    """
    cases = read_inputs(inputs, EXTENSIONS, output_dir)
    if not cases:
        raise InputError("inputs is empty; expected at least one image or slide")
    with claim_folder(output_dir) as directory, record_results(directory, _identify_job(normalizer, quality)) as record:
        for case in cases:
            suffix = case["image"].suffix
            case["output"] = directory / (case["name"] + (suffix if suffix.lower() in IMAGE_EXTENSIONS else ".tif"))
        cases = pending_cases(cases, lambda case: [case["output"]], resume)
        record.start()
        cases = [case for index, case in enumerate(cases) if is_local_index(index)]
        # Image codecs release the GIL, so images run in parallel. The slide writer has a separate thread pool.
        pool = ThreadPoolExecutor(min(get_thread_count(), MAX_THREAD_COUNT))

        def start_case(case: dict) -> bool:
            record.add_input(case)
            return _normalize_if_image(normalizer, case["image"], case["output"], device)

        try:
            for case in cases:
                case["image_future"] = pool.submit(start_case, case)

            def complete_case(case: dict) -> Path:
                if not case.pop("image_future").result():
                    _normalize_slide_with_progress(normalizer, case["image"], case["output"], quality, device)
                return case["output"]

            written, errors = attempt_cases(complete_case, cases, "Normalizing")
        finally:
            pool.shutdown(cancel_futures=True)
    if errors := gather_lists(errors):
        raise InputError.from_faults("the inputs", errors)
    return gather_lists(written)


def _identify_job(normalizer: StainMethod, quality: int | None) -> JobIdentity:
    parameters = {name: value for name, value in sorted(vars(normalizer).items()) if not name.startswith("_")}
    name = METHODS[normalizer.method] if type(normalizer) in NUMPY_METHODS.values() else type(normalizer).__name__
    method = [name, parameters.pop("network", None)]
    return JobIdentity(compute_value_digest(method), compute_value_digest([parameters, quality]))


def _normalize_if_image(normalizer: StainMethod, path: Path, output: Path, device: "torch.device | str") -> bool:
    if is_slide(path):
        return False
    if path.suffix.lower() not in EXTENSIONS:
        cause = (
            f"unsupported file type; expected {' '.join(EXTENSIONS)}" if path.exists() else "no such file or directory"
        )
        raise InputError(f"{path}: {cause}")
    rgb = RGBArray.read(path, normalizer.max_value)
    result = rgb.map_batch(
        lambda batch: move_to_host(normalizer.normalize_batch(normalizer.move_to_device(batch, device)))
    )
    write_image_like(output, result, path)
    if np.array_equal(result, rgb.image):
        logger.info("%s: output equals input; the image may contain no H&E tissue", path)
    return True


def _normalize_slide_with_progress(
    normalizer: StainMethod, path: Path, output: Path, quality: int | None, device: "torch.device | str"
) -> None:
    with create_progress_bar() as bar:
        task = bar.add_task(path.name, total=1)
        normalize_slide(
            normalizer, path, output, quality, lambda done: bar.update(task, completed=done), device, needs_tissue=True
        )
