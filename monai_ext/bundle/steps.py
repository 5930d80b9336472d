"""Steps that are common to the ``run`` lists of the configs."""

from pathlib import Path
from typing import Any

from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.engines import Workflow

from monai_ext.bundle.context import find_running_parser
from monai_ext.bundle.job_identity import identify_job
from monai_ext.bundle.workers import configure_worker_start
from monai_ext.data import InputError, claim_folder
from monai_ext.data.identity.result_record import record_results
from monai_ext.engines import CaseEvaluator
from monai_ext.utils.distributed import is_local_index
from monai_ext.utils.files import StrPath

__all__ = ["run_in_folder"]

PENDING_CASES_ID = "dataset::data"


def run_in_folder(engine: Workflow, output_dir: StrPath, dataset_dir: object) -> None:
    """Run `engine` while holding the lock on `output_dir`. `dataset_dir` is only checked for being set.

    In an inference config, the pending cases are selected again under the lock, and their results are recorded.
    """
    if dataset_dir is None:
        raise InputError("dataset_dir is not set: pass the data with --dataset_dir")
    parser = find_running_parser()
    with claim_folder(output_dir) as directory, configure_worker_start(engine.data_loader):
        if isinstance(engine, CaseEvaluator) and parser and all(key in parser for key in ("inputs", "resume")):
            _run_inference(engine, directory, parser)
        elif engine.state.epoch_length:
            engine.run()


def _run_inference(engine: CaseEvaluator, directory: Path, parser: ConfigParser) -> None:
    def record_input(engine: Any) -> None:
        if is_local_index(engine.state.batch):
            record.add_input(engine.dataset.data[engine.state.batch])

    with record_results(directory, identify_job(parser)) as record:
        # MONAI has built the dataset before this function was called, so another job may have written since.
        parser.ref_resolver.remove_resolved_content(PENDING_CASES_ID)
        cases = engine.dataset.data = parser.get_parsed_content(PENDING_CASES_ID)
        if parser.get_parsed_content("resume") and any(directory.glob("*.csv")):
            record.verify_other_results()
        record.start()
        engine.data_loader, engine.state.epoch_length = range(len(cases)), len(cases)
        if cases:
            with engine.add_event_handler(Events.ITERATION_STARTED, record_input):
                engine.run()
