"""Checkpoint a training run in its directory, and resume from it."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events

from monai_ext.bundle import RunFolder, start_from
from monai_ext.bundle.location import FORMAT_VERSION, WEIGHTS, find_source_bundle
from monai_ext.bundle.provenance import describe_origin
from monai_ext.bundle.run_directory import merge_metadata
from monai_ext.bundle.split_record import SPLIT_FILE, describe_split, is_same_split
from monai_ext.bundle.weights import save_tensors
from monai_ext.data import InputError, single_process, write_json
from monai_ext.engines.training_state import get_training_state, keep_across_restarts
from monai_ext.utils.distributed import get_process_rank
from monai_ext.utils.files import StrPath

__all__ = ["RunWriter"]

logger = logging.getLogger(__name__)
TRAINING_FILE = "training.json"


class RunWriter:
    """Start or resume a run, checkpoint it after each epoch, and finalize its directory as a bundle.

    The checkpoint is the authoritative record, and the other files are derived from it, so a kill between two writes
    loses at most the current epoch. List this handler first, so that the others start from the restored state.

    Args:
        run_folder: the run directory.
        network: the network whose weights become ``models/model.pt``.
        optimizers: the optimizers to checkpoint.
        split: the ``train`` and ``val`` cases.
        resolved: config ids that the run stores as plain values.
        metadata: entries to merge into the bundle's metadata.
        choices: Boolean settings in `resolved` that validation decides; see `RunFolder.finish`.
        init: a bundle or weights file that provides the initial weights.
        pretrain: loads pretrained weights. It is called once at the start of a new run without `init`.
        select: keep the weights with the best validation score and decide `choices`. If False, keep the last weights.
    """

    def __init__(
        self,
        run_folder: RunFolder,
        network: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        split: Mapping[str, Sequence[dict]],
        resolved: Mapping[str, Any],
        metadata: Mapping[str, Any],
        choices: Mapping[str, Sequence[str]],
        init: StrPath | None = None,
        select: bool = True,
        pretrain: Callable[[], object] | None = None,
    ) -> None:
        self.run_directory, self.network, self.optimizers = run_folder, network, optimizers
        self.split, self.init, self.select, self.pretrain = split, init, select, pretrain
        self.resolved, self.metadata, self.choices = resolved, metadata, choices if select else {}
        self.record: dict[str, Any] = {"history": [], "best": None}

    def attach(self, engine: Any) -> None:
        keep_across_restarts(engine, "network", self.network)
        for index, optimizer in enumerate(self.optimizers):
            keep_across_restarts(engine, f"optimizer_{index}", optimizer)
        engine.add_event_handler(Events.STARTED, self._start_run)

    def _start_run(self, engine: Any) -> None:
        if get_process_rank() == 0:
            self.run_directory.check()  # again, now that the directory is locked
        checkpoint = self.run_directory.load_checkpoint(self.resolved) if self.run_directory.resume else None
        if checkpoint is None:
            self._initialize_run()
        else:
            self._restore_checkpoint(engine, checkpoint)
        if origin := self.record.get("origin"):
            self.metadata = merge_metadata(self.metadata, {"monai_ext": {"origin": origin}})
        if get_process_rank() == 0:
            self._save_checkpoint(engine, weights_changed=True)
            if checkpoint is None and (initial_bundle := find_source_bundle(self.init)):
                self.run_directory.inherit_licence(initial_bundle)
            write_json(self.run_directory.path / SPLIT_FILE, self.record["split"])
            self.run_directory.write_bundle(self.resolved, self.metadata)
            # Registered here, so that they run after all other handlers and save the final state of the epoch.
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._record_epoch)
            engine.add_event_handler(Events.COMPLETED, self._finish_run)

    def _initialize_run(self) -> None:
        self.record["split"] = describe_split(self.split, find_source_bundle(self.init)) | {"selected": self.select}
        self.record["origin"] = describe_origin(self.init)
        if self.init:
            start_from(self.network, self.init)
        elif self.pretrain:
            self.pretrain()

    def _restore_checkpoint(self, engine: Any, checkpoint: dict[str, Any]) -> None:
        self.record, path = checkpoint["record"], self.run_directory.path
        if not is_same_split(self.split, self.record["split"]):
            raise InputError(f"{path}: was started on other data or labels; use --init to fine-tune it")
        if self.init and "origin" in self.record and Path(self.init).resolve() != path.resolve():  # a run's default
            expected, actual = (
                [entry["digest"] for entry in origin[:1]]
                for origin in (self.record["origin"], describe_origin(self.init))
            )
            if actual != expected:
                raise InputError(f"{path}: was not started from the weights of {self.init}; choose another directory")
        for name, part in get_training_state(engine).checkpointed.items():
            part.load_state_dict(checkpoint["parts"][name])
        engine.state.epoch, engine.state.iteration = checkpoint["epoch"], checkpoint["step"]
        logger.info("Resuming after step %d.", engine.state.iteration)

    def _record_epoch(self, engine: Any) -> None:
        state, best = get_training_state(engine), self.record["best"]
        weights = {name: tensor.cpu().contiguous().clone() for name, tensor in self.network.state_dict().items()}
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise InputError(f"the weights are not finite after step {state.iteration}; the last valid ones are kept")
        timing = {"epoch": state.epoch, "step": state.iteration, "seconds": round(state.seconds or 0.0, 1)}
        self.record["history"].append(timing | {name: float(value) for name, value in state.metrics.items()})
        score, is_best = state.rank_score, False
        if score is not None and (
            not self.select or best is None or math.isnan(best["score"]) or score >= best["score"]
        ):
            self.record["best"], is_best = {"score": float(score), "step": state.iteration, "weights": weights}, True
        self._save_checkpoint(engine, weights_changed=is_best)

    def _save_checkpoint(self, engine: Any, weights_changed: bool) -> None:
        parts = {name: part.state_dict() for name, part in get_training_state(engine).checkpointed.items()}
        position = {"epoch": engine.state.epoch, "step": engine.state.iteration}
        self.run_directory.save_checkpoint({**position, "parts": parts, "record": self.record})
        if weights_changed and self.record["best"]:
            save_tensors(self.record["best"]["weights"], self.run_directory.path / WEIGHTS)
        content = {
            "format_version": FORMAT_VERSION,
            **self._summarize_training(engine),
            "history": self.record["history"],
        }
        write_json(self.run_directory.path / TRAINING_FILE, content)

    def _summarize_training(self, engine: Any) -> dict[str, Any]:
        history, best = self.record["history"], self.record["best"] or {}
        return {
            "steps": engine.state.iteration,
            "seconds": history[-1]["seconds"] if history else 0,
            "best_step": best.get("step"),
            "best_score": best.get("score"),
            "device": engine.state.device.type,
            "cases": len(self.split["train"]),
            "patients": len({case["patient"] for case in self.split["train"]}),
        }

    def _finish_run(self, engine: Any) -> None:
        summary, device = self._summarize_training(engine), engine.state.device
        with single_process():
            self.run_directory.finish(self.split["val"], self.resolved, self.metadata, self.choices, summary, device)
