"""Provide a run with the features of slides and feature files, from its own encoder and scale only."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from monai_ext.data import InputError, SlideFeatures, read_slide_features, reading
from monai_ext.data.identity.file_digests import compute_value_digest
from monai_ext.data.readers.slide_features import describe_mismatch, is_feature_file, read_provenance
from monai_ext.inferers.slide_features.embedder import SlideEmbedder
from monai_ext.networks import PatchEncoder, load_encoder, resolve_encoder
from monai_ext.networks.encoders.spec import EncoderSource
from monai_ext.utils.distributed import gather_lists, is_local_index
from monai_ext.utils.errors import attempt_cases
from monai_ext.utils.files import StrPath

__all__ = ["SlideFeatureSource"]

ENCODER_FILE = Path("models", "encoder.pt")
# The last embedder, by its job key. The folds of a cross-validation share it, since an encoder may take gigabytes.
_last_embedder: dict[str, SlideEmbedder] = {}


class SlideFeatureSource:
    """Reads a case's feature file, or embeds its slide. Features of another encoder or scale raise `InputError`.

    Args:
        provenance: the run's encoder and scale; see `SlideFeatures`. None accepts any feature file.
        runs: run directories that may hold a copy of the encoder. Otherwise it is loaded by its name.
        weights: the encoder's checkpoint, which takes precedence over both.
        mpp: µm per pixel of the slides that do not state theirs.
        trust_features: accept a feature file if only one of it and `provenance` states the encoder or the scale.
        device: the device for the encoder.
    """

    def __init__(
        self,
        provenance: Mapping[str, Any] | None = None,
        runs: Sequence[StrPath | None] = (),
        weights: StrPath | None = None,
        mpp: float | None = None,
        trust_features: bool = False,
        device: torch.device | str = "cpu",
    ) -> None:
        self.provenance, self.runs, self.weights = provenance, [Path(run) for run in runs if run], weights
        self.mpp, self.trust_features, self.device = mpp, trust_features, device

    def __call__(self, path: StrPath, with_thumbnail: bool = True) -> SlideFeatures:
        if not is_feature_file(path):
            with reading(path, "a slide"):
                status = Path(path).stat()
            version = status.st_ino, status.st_size, status.st_ctime_ns
            return _embed_slide(self.load_embedder(path), Path(path).absolute(), self.mpp, version)
        self.check_file(path)
        return read_slide_features(path, with_thumbnail)

    def check_file(self, path: StrPath) -> None:
        """Raise `InputError` unless the feature file `path` comes from the run's encoder and scale."""
        actual = read_provenance(path)
        if self.provenance and (mismatch := describe_mismatch(actual, self.provenance, self.trust_features)):
            is_uncertain = not describe_mismatch(actual, self.provenance, trust_unstated=True)
            advice = "if they are the same, add --set trust_features=true" if is_uncertain else "embed the slide again"
            raise InputError(f"{path}: does not match the run's encoder and scale ({mismatch}); {advice}")

    def load_embedder(self, slide: StrPath) -> SlideEmbedder:
        """Return the run's embedder, after checking its weights. `slide` is the input that requires it."""
        if not (self.provenance and self.provenance["spec"]):
            raise InputError(
                f"{slide}: is not a feature file (.h5), and the run's features come from another tool, whose encoder "
                "cannot be reproduced; embed the slide with that tool"
            )
        embedder = _last_embedder.get(_compute_key(self.provenance))
        if embedder is None or embedder.device != torch.device(self.device):
            options = [self.provenance[key] for key in ("patch_size", "mpp", "min_tissue")]
            embedder = create_shared_embedder(self._load_encoder(self.provenance["spec"]), *options, device=self.device)
            if mismatch := describe_mismatch(embedder.provenance, self.provenance):
                raise InputError(
                    f"{slide}: the encoder differs from the run's ({mismatch}); pass its original checkpoint with "
                    "--set encoder_weights=PATH"
                )
        return embedder

    def cache_features(self, cases: Sequence[dict], cache_dir: StrPath) -> list[dict]:
        """Return `cases` with a checked feature file in ``features``. Slides are embedded into `cache_dir`.

        Test cases are left as they are. Under ``torchrun``, the slides are sharded.
        """

        def cache_case(case: dict) -> tuple[Path, Path]:
            if is_feature_file(path := case["image"]):
                self.check_file(path)
                return path, path
            embedder = self.load_embedder(path)
            output = Path(str(cache_dir), f"{_compute_key(embedder.describe_job(path, self.mpp))}.h5").expanduser()
            if not output.exists():
                output.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # private, since it holds patient data
                embedder.write(path, output, self.mpp)
            return path, output

        used_cases = [case for case in cases if case.get("split") != "test"]
        local_cases = [case for index, case in enumerate(used_cases) if is_local_index(index)]
        pairs, errors = attempt_cases(cache_case, local_cases, "Embedding")
        if errors := gather_lists(errors):
            raise InputError.from_faults("the training data", errors)
        outputs = dict(gather_lists(pairs))
        return [{**case, "features": outputs[case["image"]]} if case["image"] in outputs else case for case in cases]

    @staticmethod
    def remove_cache(cache_dir: StrPath) -> None:
        """Delete the directory `cache_dir`, if it exists."""
        shutil.rmtree(cache_dir, ignore_errors=True)

    def _load_encoder(self, content: Mapping[str, Any]) -> PatchEncoder:
        spec = resolve_encoder(content)
        if self.weights is not None:
            return load_encoder(replace(spec, weights=str(self.weights)))
        # The directory of a cross-validation has its runs as subdirectories.
        copies = [path for run in self.runs for path in (run / ENCODER_FILE, *run.glob(f"*/{ENCODER_FILE}"))]
        if copy := next(filter(Path.is_file, copies), None):
            encoder = PatchEncoder(spec)
            with reading(copy, "the encoder's weights"):
                encoder.load_state_dict(torch.load(copy, map_location="cpu", weights_only=True))
            return encoder
        if spec.is_local:
            raise InputError(f"encoder {spec.name}: is a local checkpoint; pass it with --set encoder_weights=PATH")
        return load_encoder(spec)


def create_shared_embedder(encoder: PatchEncoder | EncoderSource, *arguments: Any, **options: Any) -> SlideEmbedder:
    """Return a new `SlideEmbedder`, which a `SlideFeatureSource` with the same provenance then uses."""
    _last_embedder.clear()
    _embed_slide.cache_clear()
    embedder = SlideEmbedder(encoder, *arguments, **options)
    _last_embedder[_compute_key(embedder.provenance)] = embedder
    return embedder


@lru_cache(maxsize=1)
def _embed_slide(embedder: SlideEmbedder, path: Path, mpp: float | None, version: tuple[int, ...]) -> SlideFeatures:
    """Embed a slide once for all members of an ensemble. `version` is only a cache key."""
    return embedder(path, mpp)


def _compute_key(record: Mapping[str, Any]) -> str:
    return compute_value_digest({key: record[key] for key in sorted(record) if key not in ("encoder", "spec")})
