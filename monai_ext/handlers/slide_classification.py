"""Write the predictions and the encoder of a slide classifier."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ignite.engine import Events

from monai_ext.bundle.weights import save_tensors
from monai_ext.data import atomic_write, refuse_to_overwrite, write_csv
from monai_ext.data.readers.slide_features import is_feature_file
from monai_ext.handlers.prediction_table import OVERWRITE_ADVICE, PredictionTable
from monai_ext.inferers import SlideFeatureSource
from monai_ext.inferers.slide_features.source import ENCODER_FILE
from monai_ext.utils.distributed import get_process_rank
from monai_ext.utils.files import StrPath
from monai_ext.visualize import AttentionRenderer

__all__ = ["EncoderWriter", "SlidePredictionWriter"]


class SlidePredictionWriter:
    """Write a `PredictionTable` with one row per slide, and each slide's ``_attention.png`` and ``_attention.csv``.

    Args:
        output_dir: the directory for the predictions; created if missing.
        cases: all inputs.
        classes: the class names.
        renderer: computes a slide's attention.
        resume: skip the inputs that already have a row instead of raising `InputError`.
    """

    def __init__(
        self,
        output_dir: StrPath,
        cases: Sequence[dict],
        classes: Sequence[str],
        renderer: AttentionRenderer,
        resume: bool = False,
    ) -> None:
        self.output_dir, self.renderer = Path(str(output_dir)), renderer
        self.table = PredictionTable(self.output_dir, cases, classes, resume)

    def pending(self) -> list[dict]:
        """Return the cases that have no row yet. Raises `InputError` instead of overwriting another input's files."""
        pending = protected = self.table.pending()
        advice = OVERWRITE_ADVICE
        if self.table.resume:
            # Files without a row come from an interrupted run, unless another input with the same name wrote them.
            names = {Path(image).stem for image in self.table.get_other_images(self.table.cases)}
            protected = [case for case in pending if Path(case["name"]).name in names]
            advice = "it belongs to another input with the same name, so choose another output directory"
        refuse_to_overwrite((path for case in protected for path in self._get_attention_paths(case)), advice)
        return pending

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._write_case)
        engine.add_event_handler(Events.COMPLETED, self.table.finish)

    def _write_case(self, engine: Any) -> None:
        if (item := engine.state.output) is None:
            return
        case = engine.dataset.data[engine.state.batch]
        if result := self.renderer(item):
            (attention, heatmap), (image_path, table_path) = result, self._get_attention_paths(case)
            with atomic_write(image_path) as temporary_path:
                heatmap.save(temporary_path, "PNG", compress_level=3)
            size, patches = round(item["slide"].footprint), zip(item["slide"].coords.tolist(), attention, strict=True)
            rows = [{"x": x, "y": y, "size": size, "attention": f"{weight:.5g}"} for (x, y), weight in patches]
            write_csv(table_path, rows)
        self.table.add(case["image"], item["pred"].cpu().numpy()[None])  # last, since it marks the case as done

    def _get_attention_paths(self, case: Mapping[str, Any]) -> list[Path]:
        return [self.output_dir / f"{case['name']}_attention.{extension}" for extension in ("png", "csv")]


class EncoderWriter:
    """Copy the encoder into a run that trains on slides, so that it classifies slides without a download.

    Args:
        source: provides the encoder.
        cases: the training cases. Nothing is written if all are feature files.
        output_dir: the run directory.
    """

    def __init__(self, source: SlideFeatureSource, cases: Sequence[dict], output_dir: StrPath) -> None:
        self.source, self.path = source, Path(str(output_dir), ENCODER_FILE)
        self.slide = next((case["image"] for case in cases if not is_feature_file(case["image"])), None)

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._write_encoder)

    def _write_encoder(self) -> None:
        if self.slide is not None and get_process_rank() == 0 and not self.path.exists():
            weights = self.source.load_embedder(self.slide).encoder.state_dict()
            save_tensors({name: tensor.cpu() for name, tensor in weights.items()}, self.path)
