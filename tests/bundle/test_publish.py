import hashlib
import json
import re
import shutil
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import monai.bundle
import pytest
import torch

from monai_ext.bundle import (
    held_out_cases,
    infer_bundle,
    list_bundles,
    publish_bundle,
    read_metadata,
    train_bundle,
    write_demo_data,
)
from monai_ext.bundle.privacy import find_config_path, find_path
from monai_ext.data import InputError, read_cases
from tests.bundle.mock_hub import MockHub

PUBLISHED = [
    "LICENSE",
    *(f"configs/{name}" for name in ("evaluate.json", "inference.json", "logging.conf", "metadata.json")),
    *("configs/multi_gpu_train.json", "configs/train.json", "docs/README.md", "models/model.pt"),
    "models/training_digests.json",
]


@contextmanager
def serve_in_thread(server):
    with server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def run(trained_run, tmp_path):
    """A run directory that also contains unrelated user files."""
    run = shutil.copytree(trained_run, tmp_path / "run")
    for extra_file in ("notes.txt", "configs/datalist.json", "docs/phantom00.png", "models/old.pt", "out/a_pred.png"):
        (run / extra_file).parent.mkdir(exist_ok=True)
        (run / extra_file).write_text('"phantom00"')
    return run


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serve_in_thread(MockHub()) as hub:
        constants = huggingface_hub.constants
        monkeypatch.setenv("HF_TOKEN", "hf_mock")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        assert huggingface_hub.HfApi().endpoint == hub.url
        yield hub


def update_json(path, **items):
    path.write_text(json.dumps(json.loads(path.read_text()) | items))


def assert_same_predictions(bundle, run, phantoms, tmp_path):
    for name, root in {"fetched": bundle, "original": run}.items():
        infer_bundle(root, [phantoms.parent / "images/phantom04_1.png"], tmp_path / name, {"probabilities": True})
    assert len({(tmp_path / name / "phantom04_1_prob.tif").read_bytes() for name in ("fetched", "original")}) == 1


@pytest.mark.filterwarnings("ignore:No hash value provided")  # monai.bundle.download takes no checksum
def test_published_zip_downloads_with_monai(run, phantoms, tmp_path, command):
    assert "SHA-1" in command("publish", run, "site/my_lesions_v0.2.0.zip")
    archive = tmp_path / "site/my_lesions_v0.2.0.zip"
    assert zipfile.ZipFile(archive).namelist() == [f"my_lesions/{name}" for name in PUBLISHED]
    checksum = hashlib.sha1(archive.read_bytes()).hexdigest()
    assert (tmp_path / "site/my_lesions_v0.2.0.zip.sha1").read_text().split() == [checksum, archive.name]
    assert "exists already" in command("publish", run, archive, code=1)

    handler = partial(SimpleHTTPRequestHandler, directory=archive.parent)
    with serve_in_thread(ThreadingHTTPServer(("127.0.0.1", 0), handler)) as site:
        url = f"http://127.0.0.1:{site.server_port}/{archive.name}"
        monai.bundle.download("my_lesions", bundle_dir=tmp_path / "zoo", url=url, progress=False)
    assert read_metadata(tmp_path / "zoo/my_lesions")["changelog"].keys() == {"0.1.0", "0.2.0"}
    network = monai.bundle.load("my_lesions", bundle_dir=tmp_path / "zoo", device="cpu")
    torch.testing.assert_close(network.state_dict(), torch.load(run / "models/model.pt"), rtol=0, atol=0)
    assert_same_predictions(tmp_path / "zoo/my_lesions", run, phantoms, tmp_path)


def test_published_copy_recognizes_training_data_and_drops_checkpoint_wrapper(run, phantoms, tmp_path):
    weights = torch.load(run / "models/model.pt")
    wrapped = {"model": {f"module.{name}": tensor for name, tensor in weights.items()}, "data": "/ward/phantom00"}
    torch.save(wrapped, run / "models/model.pt")
    publish_bundle(run, tmp_path / "copy.zip")
    shutil.unpack_archive(tmp_path / "copy.zip", tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "copy/models/model.pt"), weights, rtol=0, atol=0)
    assert "phantom" not in (tmp_path / "copy/models/training_digests.json").read_text()
    cases = read_cases(phantoms.parent)
    for subset in ("unseen", "val"):
        assert held_out_cases(cases, tmp_path / "copy", subset) == held_out_cases(cases, run, subset)
    assert len(held_out_cases(cases, tmp_path / "copy")["cases"]) == 16
    assert "models/training_digests.json" in publish_bundle(tmp_path / "copy", "lab/again", dry_run=True).files


def test_hub_upload_is_private_and_matches_dry_run(run, hub, phantoms, tmp_path, command):
    listed = [line.split()[-1] for line in command("publish", run, "lab/lesions", "--dry-run").splitlines()[:-1]]
    assert listed == [*PUBLISHED, "README.md"]
    assert not hub.repos

    assert "--source huggingface_hub --repo lab/lesions --version 0.1.0" in command("publish", run, "lab/lesions")
    files = hub.commits[hub.repos["lab/lesions"]["refs"]["0.1.0"]]
    assert hub.repos["lab/lesions"]["private"]
    assert sorted(files) == sorted(listed)
    for secret in ("phantom0", str(tmp_path.parent)):
        assert not any(secret.encode() in sent for sent in (hub.received, *files.values()))
    monai.bundle.download("lesions", "0.1.0", tmp_path / "zoo", "huggingface_hub", "lab/lesions", progress=False)
    assert_same_predictions(tmp_path / "zoo/lesions", run, phantoms, tmp_path)


def test_hub_upload_checks_visibility_version_and_token(run, hub, command, monkeypatch):
    (run / "docs/data_license.txt").write_text("Old terms.")
    command("publish", run, "lab/open", "--public")
    assert not hub.repos["lab/open"]["private"]
    assert "is public; add --public" in command("publish", run, "lab/open", "--version", "0.2.0", code=1)
    assert "version 0.1.0 exists already" in command("publish", run, "lab/open", "--public", code=1)
    assert len(hub.commits) == 1
    for name in ("configs/multi_gpu_train.json", "docs/data_license.txt"):
        (run / name).unlink()
    (run / "LICENSE").write_text("MIT License")
    command("publish", run, "lab/open", "--public", "--version", "0.2.0")
    assert ["configs/multi_gpu_train.json" in files for files in hub.commits.values()] == [True, False]
    old_files, new_files = hub.commits.values()
    assert old_files.keys() - new_files.keys() == {"configs/multi_gpu_train.json", "docs/data_license.txt"}
    assert (new_files["LICENSE"], b"license: mit" in new_files["README.md"]) == (b"MIT License", True)
    assert len(set(hub.repos["lab/open"]["refs"].values())) == 2
    assert "403, no right to create" in command("publish", run, "other/lesions", code=1)
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: None)
    assert "hf auth login" in command("publish", run, "lab/new", code=1)


def test_invocation_paths_are_removed(run, tmp_path):
    update_json(run / "configs/inference.json", dataset_dir="ward 7", output_dir="C:\\Users\\me", bundle_root=str(run))
    update_json(run / "configs/train.json", init="../monday", table="ward/labels.csv", patient_pattern="$'ward 7/(.*)'")
    publish_bundle(run, tmp_path / "a.zip")
    archive = zipfile.ZipFile(tmp_path / "a.zip")
    text = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".json")).decode()
    assert not [secret for secret in ("ward 7", "Users", str(run), "monday", "labels.csv") if secret in text]


@pytest.mark.parametrize(
    ("file", "addition", "message"),
    [
        ("docs/README.md", "Trained on `/data/ward/scans`.", "contains the path /data/ward/scans"),
        ("docs/README.md", "It fails on Phantom03.", "contains the training identifier 'phantom03'"),
        ("configs/inference.json", {"atlas": "D:\\atlas"}, "contains the path D:"),
        ("configs/train.json", {"extra": [{"image": "scans/a.nii.gz"}]}, "contains the path scans/a.nii.gz"),
        ("configs/train.json", {"exclude": ["phantom01"]}, "contains the training identifier 'phantom01'"),
        ("configs/metadata.json", {"data_source": "~/scans"}, "contains the path ~/scans"),
    ],
)
def test_other_paths_and_patient_ids_are_rejected(run, tmp_path, file, addition, message):
    if isinstance(addition, str):
        (run / file).write_text((run / file).read_text() + addition)
    else:
        update_json(run / file, **addition)
    with pytest.raises(InputError, match=f"{file}: {message}"):
        publish_bundle(run, tmp_path / "a.zip")
    assert not list(tmp_path.glob("*.zip*"))


def test_generic_patient_ids_are_not_false_positives(run):
    names = ["lesion_1", "background_1", "grant", "image", "7", "0001", "A"]
    update_json(run / "split.json", train=[{"patient": name, "file": f"{name}.png", "digest": "0"} for name in names])
    metadata = read_metadata(run)
    metadata["network_data_format"]["outputs"]["pred"]["channel_def"] = {"0": "liver", "1": "lesion"}
    update_json(run / "configs/metadata.json", **metadata)
    update_json(run / "split.json", val=[{"patient": "liver_1", "file": "liver_1.png", "digest": "1"}])
    assert list(publish_bundle(run, "a.zip", dry_run=True).files) == PUBLISHED


def test_run_inherits_origin_and_licenses_and_omits_reference_path(tmp_path):
    first = shutil.copytree(list_bundles()["he_stain_gan"], tmp_path / "first")
    (first / "docs/data_license.txt").write_text("Share alike.")
    (first / "LICENSE").write_text("Non-commercial License 1.0\n\nNo sale.")
    update_json(first / "configs/metadata.json", name="First model", data_source="The open tile set")
    data = write_demo_data(first, tmp_path / "data", patients=5)
    settings = {"epochs": 1, "steps_per_epoch": 1, "reference": data.parent / "images/phantom00.png"}
    train_bundle("he_stain_gan", data, tmp_path / "run", settings=settings | {"init": first / "models/model.pt"})
    train_bundle("he_stain_gan", data, tmp_path / "run", settings=settings | {"epochs": 2, "resume": True})
    with pytest.raises(InputError, match="was not started from the weights of he_stain_dcgmm"):
        train_bundle(
            "he_stain_gan", data, tmp_path / "run", settings=settings | {"resume": True, "init": "he_stain_dcgmm"}
        )
    publish_bundle(tmp_path / "run", tmp_path / "a.zip")
    card, terms = (
        zipfile.ZipFile(tmp_path / "a.zip").read(f"a/docs/{name}").decode()
        for name in ("README.md", "data_license.txt")
    )
    assert terms.endswith("terms below.\n\nShare alike.\n\nNon-commercial License 1.0\n\nNo sale.")
    for text in ("- First model 0.1.0.", "The open tile set", "License: Non-commercial License 1.0.", "Share alike."):
        assert text in card
    assert not re.search(r"\d to \d", card.partition("| Score")[2])
    assert not [file for file in (tmp_path / "run/configs").iterdir() if "phantom00" in file.read_text()]


def test_paths_are_distinguished_from_similar_text():
    for text in ("/scratch", "--data=/mnt/a", "pacs:/export/a", "\\\\nas\\share", "$'/a/b\\x23'", "file:///a", "../x"):
        assert find_config_path({"key": [text]}), text
    for text in (
        "1/5",
        "a / b",
        "$@a // 2",
        "$@run.path / '.cache'",
        "https://a.org/b/c",
        "µm/px",
        ".nii.gz",
        "<b></b>",
    ):
        assert not find_config_path({"key": [text]}), text
    assert not find_path("models/model.pt holds the weights")


def test_built_in_bundles_publish_if_they_have_weights():
    for name, root in list_bundles().items():
        if (root / "models/model.pt").exists():
            assert "split.json" not in publish_bundle(name, "lab/copy", dry_run=True).files
        else:
            with pytest.raises(InputError, match="has no weights"):
                publish_bundle(name, "lab/copy", dry_run=True)
