import numpy as np
import torch
from ignite.engine import Engine
from PIL import Image
from torch.utils.data import WeightedRandomSampler

from monai_ext.data import LazyPatchDataset, sample_patches
from monai_ext.handlers import FalsePositiveRescan, HardExampleMining
from monai_ext.inferers import SlideHeatmapInferer
from monai_ext.networks import PatchClassifier, PatchDescription
from monai_ext.transforms import LoadPatchd
from tests.slide_files import write_slide


class DarknessClassifier(PatchClassifier):
    def __init__(self):
        super().__init__(16, 16)
        self.threshold = torch.nn.Parameter(torch.tensor(90.0))

    def describe(self, patches):
        darkness = self.threshold - patches.float().mean((1, 2, 3))
        return PatchDescription(*[torch.stack([-darkness, darkness], 1) / 10] * 3)


def test_false_positive_replaces_normal_patch_and_annotated_tumor_does_not(tmp_path):
    pixels, mask = np.tile(np.uint8([200, 120, 190])[:, None, None], (1, 320, 480)), np.zeros((320, 480), bool)
    pixels[:, 64:128, 64:128] = pixels[:, 208:224, 400:416] = np.uint8([80, 20, 110])[:, None, None]
    mask[64:128, 64:128] = True
    Image.fromarray(mask).save(label := tmp_path / "mask.png")
    case = {"image": write_slide(tmp_path / "a.tif", pixels), "label": label, "is_slide": True, "mpp": None}
    patches = sample_patches(cases := [case | {"name": "a", "patient": "a"}], 0.97, 16, per_class=8)
    dataset = LazyPatchDataset(patches, LoadPatchd("image", 0.97, 16), lambda item: item)
    mining = HardExampleMining(WeightedRandomSampler(np.ones(16), 16), None)
    assert min(item["image"].float().mean() for item in dataset if item["label"] == 0) > 90  # also fills the cache
    rescan = FalsePositiveRescan(cases, dataset, DarknessClassifier(), SlideHeatmapInferer(0.97), mining, [0.2])
    mining.attach = (attached_engines := []).append
    rescan.attach(engine := Engine(lambda *_: None))
    assert attached_engines == [engine]
    engine.run([{"image": torch.zeros(1, 3, 8, 8)}], max_epochs=2)
    ((index,),) = dataset.moved_centers[:, 0].isfinite().nonzero().tolist()
    assert dataset.moved_centers[index].tolist() == [216, 408]
    assert (dataset[index]["label"], dataset[index]["image"].float().mean()) == (0, 70)
    assert mining.scores[index] > 0.4
