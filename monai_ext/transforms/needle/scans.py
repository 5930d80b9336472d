"""Loading of ultrasound volumes with their masks, and insertion of simulated needles."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.transforms import RandomizableTransform
from monai.utils import convert_to_dst_type, convert_to_tensor

from monai_ext.data import InputError
from monai_ext.data.views.needle import WorkingGrid, check_beam_axis, get_affine_in_mm
from monai_ext.ops.needle.shape import BeamAxis, Needle, rasterize_needles
from monai_ext.phantoms.needle.insert import NeedleSimulator
from monai_ext.transforms.dictionary import RandDictionaryTransform
from monai_ext.transforms.needle.annotations import MASK_VALUES, fit_annotation
from monai_ext.transforms.needle.intensity import NormalizeUltrasound
from monai_ext.transforms.segmentation.scans import LoadScan, LoadScanMask

__all__ = ["LoadNeedleCase", "RandInsertNeedle", "RandInsertNeedled"]


class RandInsertNeedle(RandomizableTransform):
    """Insert distractors and simulated needles into a (1, X, Y, Z) volume with black level 0. Returns float32.

    Args:
        prob: probability of inserting a needle. Distractors are always inserted, so that they do not leak the label.
        beam_axis: voxel axis of the ultrasound beam. With None, the needle's orientation is unconstrained.
        simulator: defaults to 17G and 22G needles, 5 to 45 mm long, at angles of 5 to 80 degrees.
        spacing: voxel size in mm, which overrides a MetaTensor's affine.
        max_count: the number of needles is uniform from 1 to this.

    Attributes:
        needles: the needles of the last call, in mm.
        needle: the first of them, or None.
        mask: their uint8 mask, with the array type of the image.
    """

    def __init__(
        self,
        prob: float = 1.0,
        beam_axis: BeamAxis = None,
        simulator: NeedleSimulator | None = None,
        spacing: float | None = None,
        max_count: int = 1,
    ) -> None:
        if not isinstance(max_count, int) or max_count < 1:
            raise InputError(f"the number of simulated needles must be a positive integer, got {max_count!r}")
        super().__init__(prob)
        self.max_count, self._count = max_count, 1
        self.needles: list[Needle] = []
        self.beam_axis, self.spacing = check_beam_axis(beam_axis), spacing
        self.simulator = simulator or NeedleSimulator()
        self.needle: Needle | None = None
        self.mask: Any = None
        self._seed = 0

    def randomize(self, data: Any = None) -> None:
        super().randomize(None)
        self._seed = int(self.R.randint(2**31))
        self._count = 1 + int(self.R.randint(self.max_count))

    def __call__(self, img: NdarrayOrTensor, randomize: bool = True) -> NdarrayOrTensor:
        if randomize:
            self.randomize()
        if img.ndim != 4 or len(img) != 1:
            raise InputError(f"img must have shape (1, X, Y, Z), got {tuple(img.shape)}")
        affine, rng = get_affine_in_mm(img, self.spacing), np.random.default_rng(self._seed)
        volume = np.array(convert_to_tensor(img, track_meta=False)[0].cpu().numpy(), np.float32, order="C")
        self.needles = self.simulator.insert_needles(
            volume, affine, rng, self.beam_axis, self._count * self._do_transform
        )
        self.needle, mask = next(iter(self.needles), None), rasterize_needles(self.needles, volume.shape, affine)
        self.mask = convert_to_dst_type(mask[None], img, dtype=torch.uint8)[0]
        return convert_to_dst_type(volume[None], img, dtype=torch.float32)[0]


class RandInsertNeedled(RandDictionaryTransform):
    """Dictionary form of `RandInsertNeedle`.

    The needles' voxels are set to 1 in ``label_key``, which is created if missing. ``needle_key`` gets the first one.
    """

    def __init__(
        self,
        keys: KeysCollection,
        label_key: str = "label",
        needle_key: str | None = None,
        prob: float = 1.0,
        beam_axis: BeamAxis = None,
        simulator: NeedleSimulator | None = None,
        spacing: float | None = None,
        allow_missing_keys: bool = False,
        max_count: int = 1,
    ) -> None:
        super().__init__(keys, RandInsertNeedle(prob, beam_axis, simulator, spacing, max_count), allow_missing_keys)
        self.label_key, self.needle_key = label_key, needle_key

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = super().__call__(data)
        if any(key in data for key in self.keys):
            label = mask = self.transform.mask
            if self.label_key in data:
                mask = convert_to_dst_type(mask, data[self.label_key])[0]
                label = data[self.label_key] * (mask == 0) + mask
            result[self.label_key] = label
            if self.needle_key:
                result[self.needle_key] = self.transform.needle
        return result


class LoadNeedleCase:
    """Load and normalize a case's ``image``. With ``label`` or ``simulation``, add its mask, ``targets`` and ``truth``.

    ``targets`` lists the simulated needles, or those fitted to the mask; ``truth`` is the first `Needle`, or None.
    A mask may give each needle its own value, and may label tips with the value 2. Only the first frame of a
    needle-free sequence is used.

    Args:
        spacing: voxel size of the working grid, in mm. A volume that cannot be resampled to it is rejected.
        beam_axis: see `RandInsertNeedle`.
        simulator: the simulator for cases from `with_simulated_needles`.
        max_simulated: the maximum number of needles that are simulated in one volume.
    """

    def __init__(
        self,
        spacing: float = 0.5,
        beam_axis: BeamAxis = None,
        simulator: NeedleSimulator | None = None,
        max_simulated: int = 1,
    ) -> None:
        self.spacing, self.beam_axis = spacing, check_beam_axis(beam_axis)
        self.simulator, self.max_simulated = simulator, max_simulated

    def __call__(self, case: Mapping[str, Any]) -> dict[Any, Any]:
        image: Any = LoadScan()(case["image"], case.get("series"))
        affine = get_affine_in_mm(image)
        WorkingGrid(image.shape[1:], affine, self.spacing, self.beam_axis)
        normalize = NormalizeUltrasound()
        frames = normalize(image)
        if len(frames) > 1 and "label" in case:
            raise InputError(f"a labeled image must have 1 frame, got {len(frames)}; save each frame separately")
        image = image[:1]
        item: dict[Any, Any] = {**case, "image": frames[:1]}
        if "label" in case:
            classes: Any = LoadScanMask(MASK_VALUES)(case["label"], image)
            item["label"] = (classes > 0).byte()
            try:
                item["targets"] = fit_annotation(classes.numpy()[0], item["image"].numpy()[0], affine, self.beam_axis)
            except InputError as error:
                raise InputError(f"{case['label']}: {error}") from error
            item["truth"] = next(iter(item["targets"]), None)
        elif 1 < len(np.unique(image.numpy().ravel()[::3])) <= 3:
            raise InputError(
                "image has at most 3 distinct values and is probably a mask; "
                "name it STEM_mask.nii.gz, or put it in the label column of the data list"
            )
        elif "simulation" in case:
            prob, rng = float(case["simulation"]["needle"]), np.random.RandomState(case["simulation"]["seed"])
            insert = RandInsertNeedled(
                "image", "label", "truth", prob, self.beam_axis, self.simulator, max_count=self.max_simulated
            )
            item = insert.set_random_state(state=rng)(item)
            item["image"], item["targets"] = normalize(item["image"]), insert.transform.needles
        return item
