"""Train the network of the included metastasis weights on PatchCamelyon, optionally by distillation.

``python -m tools.train_metastasis_weights OUTPUT.pt`` reads ``pathology/pcam`` and ``pcam_large`` in
``MONAI_EXT_DATA``. Only the validation patches of ``pcam_large`` are scored, so those of ``pcam`` stay held out.
"""

import argparse
import os
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
import timm
import torch
from monai.data import DataLoader, Dataset
from monai.transforms import Compose
from monai.utils import set_determinism
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import RandomSampler, default_collate

from monai_ext import transforms
from monai_ext.engines import ConvMuon, MixedPrecisionInferer
from monai_ext.inferers import make_normalizer
from monai_ext.metrics import binary_auc
from monai_ext.networks import ResidualPatchNet

NORMALIZERS = ("macenko", "reinhard", "reinhard", "vahadane", "dcgmm", "gan")  # Reinhard changes a patch most
PATCH_SIZE, SMALL_CROP_SIZE = 96, 64
TEACHER_INPUT_SIZE, TEACHER_LEARNING_RATE, TEACHER_BATCH_SIZE = 196, 6e-5, 128
TEMPERATURE = 2
Batch = tuple[torch.Tensor, torch.Tensor]
infer = MixedPrecisionInferer()


class Teacher(nn.Module):
    """A pretrained timm classifier that receives upsampled patches."""

    def __init__(self, name: str) -> None:
        super().__init__()
        options = {"img_size": TEACHER_INPUT_SIZE} if name.startswith("vit") else {}
        self.network = timm.create_model(name, pretrained=True, num_classes=2, drop_path_rate=0.1, **options)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.network(functional.interpolate((patches / 255 - 0.45) * 4.4, TEACHER_INPUT_SIZE, mode="bilinear"))


def read_patches(archives: Sequence[Path]) -> list[dict]:
    """Return the ``image`` and ``label`` of each ``SPLIT/LABEL/*.jpg`` in `archives`."""
    patches = []
    for path in archives:
        with tarfile.open(path) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                image = Image.open(BytesIO(archive.extractfile(member).read()))  # type: ignore[union-attr]
                pixels = np.moveaxis(np.asarray(image), -1, 0).copy()
                patches.append({"image": torch.from_numpy(pixels), "label": int(Path(member.name).parent.name)})
    return patches


def generate_batches(
    patches: list[dict], step_count: int, batch_size: int, crop_size: int, device: torch.device
) -> Iterator[Batch]:
    """Yield `step_count` batches of augmented images and their labels."""
    if not step_count:
        return
    augmentation = [
        transforms.RandStainNormalized("image", list(map(make_normalizer, NORMALIZERS)), prob=0.35),
        transforms.RandOrientedCropd("image", crop_size, shift=8, warp=0.2),
        transforms.RandScannerJitterd("image", prob=0.9, strength=0.9),
        transforms.RandScanArtifactsd("image"),
    ]
    dataset = Dataset(patches, Compose(augmentation))
    dataset[0]  # loads the Numba kernels before the workers fork
    workers = {"num_workers": len(os.sched_getaffinity(0)) - 1, "multiprocessing_context": "fork", "pin_memory": True}
    for batch in DataLoader(
        dataset,
        batch_size=batch_size,
        sampler=RandomSampler(dataset, num_samples=step_count * batch_size),
        collate_fn=default_collate,
        **(workers if device.type == "cuda" else {}),
    ):
        yield batch["image"].to(device, non_blocking=True).float(), batch["label"].to(device, non_blocking=True)


@torch.no_grad()
def compute_auc(network: nn.Module, patches: list[dict], device: torch.device) -> float:
    """Return the AUC of `network` on `patches`, in one orientation."""
    network.eval()
    batches = torch.stack([patch["image"] for patch in patches]).split(64)
    logits = torch.cat([infer(batch.to(device).float(), network) for batch in batches]).cpu().numpy()
    network.train()
    return binary_auc(np.array([patch["label"] for patch in patches]), logits[:, 1] - logits[:, 0])


def run_steps(
    optimizer: torch.optim.Optimizer, losses: Iterator[torch.Tensor], step_count: int, report: Callable[[], float]
) -> None:
    """Minimize `losses` with a linear warmup and decay, and print the result of `report` four times."""
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * step_count), (1 - step / step_count) / 0.95)
    )
    start = time.monotonic()
    for step, loss in enumerate(losses, 1):
        loss.backward()
        nn.utils.clip_grad_norm_([weight for group in optimizer.param_groups for weight in group["params"]], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if (step_count - step) % max(step_count // 4, 1) == 0:
            print(f"step {step}: AUC {report():.4f} after {time.monotonic() - start:.0f} s", flush=True)


def compute_loss(network: nn.Module, batch: Batch, teachers: Sequence[nn.Module] = ()) -> torch.Tensor:
    """Return the cross-entropy with the labels, or with the mean prediction of `teachers` on partly mixed images."""
    images, labels = batch
    if not teachers:
        return functional.cross_entropy(infer(images, network), labels, label_smoothing=0.05)
    # Mixup of half the batch queries the teachers on images that they have not memorized.
    weights = (torch.rand(len(images), 1, 1, 1, device=images.device) - 0.5).clamp_(min=0)
    images = images.lerp(images.roll(1, 0), weights)
    with torch.no_grad():
        targets = torch.stack([infer(images, teacher) for teacher in teachers]).mean(0)
    return functional.cross_entropy(infer(images, network) / TEMPERATURE, (targets / TEMPERATURE).softmax(1))


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.train_metastasis_weights", description=__doc__)
    parser.add_argument("output", type=Path, help="the weights file to write")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=700, help="steps on whole patches")
    parser.add_argument("--small-steps", type=int, default=2500, help="preceding steps on 64 px crops")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--learning-rate", type=float, default=0.0015)
    parser.add_argument("--teachers", nargs="*", default=[], help="timm models to fine-tune and distill")
    parser.add_argument("--teacher-steps", type=int, default=2500)
    options = parser.parse_args()
    set_determinism(0)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = False, True
    root, device = Path(os.environ["MONAI_EXT_DATA"]), options.device
    training = read_patches([root / "pathology/pcam/train.tar", root / "pcam_large/train.tar"])
    validation = read_patches([root / "pcam_large/valid.tar"])

    def fit_network(
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        step_counts: dict[int, int],
        batch_size: int,
        teachers: Sequence[nn.Module] = (),
    ) -> None:
        def save_and_score() -> float:
            if isinstance(network, ResidualPatchNet):
                weights = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
                torch.save(weights, options.output)
            return compute_auc(network, validation, device)

        losses = (
            compute_loss(network, batch, teachers)
            for crop_size, step_count in step_counts.items()
            for batch in generate_batches(training, step_count, batch_size, crop_size, device)
        )
        run_steps(optimizer, losses, sum(step_counts.values()), save_and_score)
        network.eval()

    teachers = [Teacher(name).to(device) for name in options.teachers]
    for teacher in teachers:
        optimizer = torch.optim.AdamW(teacher.parameters(), TEACHER_LEARNING_RATE, weight_decay=0.05, fused=True)
        fit_network(teacher, optimizer, {PATCH_SIZE: options.teacher_steps}, TEACHER_BATCH_SIZE)
    student = ResidualPatchNet(depths=(1, 1, 1))
    student.load_pretrained()
    student = student.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    step_counts = {SMALL_CROP_SIZE: options.small_steps, PATCH_SIZE: options.steps}
    optimizer = ConvMuon(student.parameters(), options.learning_rate)
    fit_network(student, optimizer, step_counts, options.batch_size, teachers)


if __name__ == "__main__":
    main()
