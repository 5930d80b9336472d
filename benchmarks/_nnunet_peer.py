"""Train nnU-Net v2 without mirroring for a time budget, and predict. Runs in the peers' environment.

The argument is the JSON file of a job, and the timings are written to ``timings.json`` beside it.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

DATASET_NAME, CONFIGURATION = "Dataset001_Benchmark", "3d_fullres"
EXTENSION = ".nii.gz"


def main(job_path: Path) -> None:
    """Run the job. Planning and preprocessing are timed separately, and do not count toward the budget."""
    job, directory = json.loads(job_path.read_text()), job_path.parent
    os.environ.update({f"nnUNet_{name}": str(directory / name) for name in ("raw", "preprocessed", "results")})
    start = time.perf_counter()
    _prepare_dataset(job, directory)
    timings = {"preprocessing": time.perf_counter() - start}
    if job["device"] == "cpu":
        os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112 (workers would compete with the network for the cores)
    trainer, timings["steps"], timings["training"] = _train_network(job)
    start = time.perf_counter()
    _predict_files(trainer, job["inputs"], directory / "predictions")
    timings["inference"] = time.perf_counter() - start
    (directory / "timings.json").write_text(json.dumps(timings))


def _prepare_dataset(job: dict, directory: Path) -> None:
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    raw_directory, names = directory / "raw" / DATASET_NAME, [f"case{index}" for index in range(len(job["train"]))]
    for subdirectory, suffix, column in (("imagesTr", "_0000", 0), ("labelsTr", "", 1)):
        (raw_directory / subdirectory).mkdir(parents=True)
        for name, paths in zip(names, job["train"], strict=True):
            shutil.copyfile(paths[column], raw_directory / subdirectory / f"{name}{suffix}{EXTENSION}")
    description = {
        "channel_names": {"0": job["modality"]},
        "labels": {name: index for index, name in enumerate(job["classes"])},
        "numTraining": len(names),
        "file_ending": EXTENSION,
    }
    (raw_directory / "dataset.json").write_text(json.dumps(description))
    api.extract_fingerprints([1], num_processes=job["threads"], verbose=False)
    api.plan_experiments([1])
    api.preprocess([1], configurations=[CONFIGURATION], num_processes=[job["threads"]])


def _train_network(job: dict) -> tuple:
    """Run nnU-Net's own steps, with its polynomial schedule compressed to the budget and no time spent validating."""
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    torch.set_num_threads(job["threads"])
    torch.backends.cudnn.benchmark = True
    device = torch.device(job["device"])
    trainer = get_trainer_from_args(DATASET_NAME, CONFIGURATION, "all", "nnUNetTrainerNoMirroring", device=device)
    trainer.on_train_start()
    trainer.network.train()
    start, step_count = time.perf_counter(), 0
    while (progress := (time.perf_counter() - start) / (60 * job["minutes"])) < 1:
        trainer.optimizer.param_groups[0]["lr"] = trainer.initial_lr * (1 - progress) ** 0.9
        trainer.train_step(next(trainer.dataloader_train))
        step_count += 1
    seconds = time.perf_counter() - start
    trainer.on_train_end()
    return trainer, step_count, seconds


def _predict_files(trainer: object, inputs: list[str], output_directory: Path) -> None:
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(use_mirroring=False, device=trainer.device, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, ["all"])
    output_directory.mkdir()
    outputs = [str(output_directory / Path(path).name.removesuffix(EXTENSION)) + "_pred" for path in inputs]
    predictor.predict_from_files_sequential([[path] for path in inputs], outputs)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
