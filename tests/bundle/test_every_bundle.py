import csv
import errno
import json
import os
import shutil
from pathlib import Path

import jsonschema
import monai.bundle
import pytest
import torch

from monai_ext.bundle import (
    list_bundles,
    open_workflow,
    publish_bundle,
    read_metadata,
    verify_bundle,
)
from monai_ext.data import split_extension
from tests.demo_data import write_small_demo_data
from tests.output_files import list_outputs
from tools.make_bundles import generate_files, list_bundle_names


@pytest.fixture(scope="module", params=list_bundles())
def name(request):
    return request.param


def run_with_monai(root, config, **options):
    monai.bundle.run(config_file=f"{root}/configs/{config}.json", logging_file=False, **options)


@pytest.fixture(scope="module")
def data(name, tmp_path_factory):
    return write_small_demo_data(name, tmp_path_factory.mktemp(name))


@pytest.fixture(scope="module")
def run(name, data, tmp_path_factory):
    """A run that was trained by ``monai.bundle.run`` with DataLoader workers, then moved."""
    directory, short_settings = tmp_path_factory.mktemp("runs"), {"minutes": None, "epochs": 1, "steps_per_epoch": 2}
    settings = read_metadata(name)["monai_ext"]["demo"]["settings"] | short_settings | {"num_workers": 2}
    run_with_monai(
        list_bundles()[name], "train", dataset_dir=str(data), output_dir=str(directory / "first"), **settings
    )
    return (directory / "first").rename(directory / "moved")


@pytest.fixture(scope="module")
def image(data):
    return data.parent / next(csv.DictReader(data.read_text().splitlines()))["image"]


def copy_with_sidecars(image, target):
    """An imzML file needs its .ibd."""
    stem = split_extension(image)[0]
    for file in image.parent.glob(f"{stem}.*"):
        shutil.copy(file, target.with_name(split_extension(target)[0] + file.name.removeprefix(stem).upper()))


def test_configs_match_their_source(name):
    assert name in list_bundle_names()
    files = generate_files(name)
    assert {path: path.read_text() for path in files} == files, "run: make bundles"
    assert set(list_bundles()[name].glob("configs/**/*.json")) <= set(files)


def test_metadata_matches_monai_schema(name):
    if not os.environ.get("MONAI_EXT_SCHEMA"):
        pytest.skip("the schema check needs MONAI_EXT_SCHEMA")
    schema = json.loads(Path(os.environ["MONAI_EXT_SCHEMA"]).read_text())
    jsonschema.validate(read_metadata(name), schema)


def test_model_card_states_intended_use(name):
    assert "not a medical device" in " ".join((list_bundles()[name] / "docs" / "README.md").read_text().split())


def test_augmentation_varies_between_samples(name, data, tmp_path):
    """Even ``if compose:`` reseeds a Compose once a seed is set, which silently makes augmentation constant."""
    settings = read_metadata(name)["monai_ext"]["demo"]["settings"]
    workflow = open_workflow(name, "train", settings | {"dataset_dir": data, "output_dir": tmp_path / "run"})
    workflow.initialize()
    dataset = workflow.train_dataset
    assert len({dataset[0]["image"].numpy().tobytes() for _ in range(6)}) > 2


def test_monai_infers_and_evaluates_from_any_working_directory(run, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_with_monai(run, "inference", dataset_dir=str(data), output_dir="predictions")
    run_with_monai(run, "evaluate", dataset_dir=str(data), output_dir="evaluation")

    assert len(list_outputs("predictions")) >= 6
    assert sorted(os.listdir("evaluation")) == ["metrics.csv", "metrics.json", "report.html"]
    results = json.loads((tmp_path / "evaluation/metrics.json").read_text())
    training_patients = {case["patient"] for case in json.loads((run / "split.json").read_text())["train"]}
    assert results["cases"]
    assert not training_patients & {case["patient"] for case in results["cases"]}


def test_run_is_a_publishable_bundle(name, run, data, monkeypatch):
    assert read_metadata(run)["eval_metrics"]
    for path in [*(run / "configs").iterdir(), run / "docs/README.md"]:
        assert str(data.parents[1]) not in path.read_text()
    weights = torch.load(run / "models/model.pt", weights_only=True)
    torch.testing.assert_close(monai.bundle.load(run.name, bundle_dir=run.parent, device="cpu").state_dict(), weights)
    assert "models/model.pt" in publish_bundle(run, "lab/model", dry_run=True).files
    if not os.environ.get("MONAI_EXT_SCHEMA"):
        monkeypatch.setattr("monai_ext.bundle.verify._check_schema", lambda root: "skipped")
    outcomes = verify_bundle(run) | {key: text for key, text in verify_bundle(name).items() if text != "ok"}
    assert not {check: outcome for check, outcome in outcomes.items() if outcome.startswith("failed")}


def test_corrupt_files_are_reported_and_special_characters_are_supported(run, image, command, tmp_path):
    extension, content = split_extension(image)[1].upper(), image.read_bytes()
    (directory := tmp_path / "$ward é #7/bed").mkdir(parents=True)
    corrupt_files = {"empty": b"", "truncated": content[: len(content) // 2], "prose": b"No scan today.\n" * 99}
    for stem, file_content in {"@Zoë's scan": content, "._@Zoë's scan": b"\0\5\26\7", **corrupt_files}.items():
        copy_with_sidecars(image, directory / f"{stem}{extension}")
        (directory / f"{stem}{extension}").write_bytes(file_content)
    (directory / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")

    lines = command("infer", run, directory.parent.name, f"gone{extension}", "-o", "%out", code=1).splitlines()
    for stem in [*corrupt_files, "gone"]:
        assert sum(f"{stem}{extension}: " in line for line in lines) == 1, lines
    assert "4 errors" in " ".join(lines)
    command("infer", run, image, "-o", "plain")
    special, plain = (
        {file.name.removeprefix(stem).lower(): file for file in (tmp_path / out).glob(f"{stem}*")}
        for out, stem in {"%out/bed": "@Zoë's scan", "plain": split_extension(image)[0]}.items()
    )
    assert special.keys() == plain.keys() != set()
    for suffix in plain:
        assert special[suffix].read_bytes() == plain[suffix].read_bytes()

    other_image = next(path for path in sorted(image.parent.glob(f"*{image.suffix}")) if path != image)
    copy_with_sidecars(other_image, directory / f"@Zoë's scan{extension}")
    assert "same name" in command("infer", run, directory.parent.name, "-o", "%out", "--resume", code=1)


def test_full_disk_leaves_no_partial_file_and_job_resumes(run, image, command, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        message = command("infer", run, image, "-o", "out", code=1).splitlines()[-1]
    assert "out/" in message
    assert "No space left" in message
    assert [name for name in list_outputs("out") if not name.startswith(".volumes/")] == []  # a journal may remain
    command("infer", run, image, "-o", "out", "--resume")
    assert list_outputs("out")
    assert not Path("out/.volumes").exists()
