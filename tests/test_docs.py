"""The manual's links, examples and notebooks."""

import importlib.util
import inspect
import os
import re
import shlex
import sys
from pathlib import Path

import huggingface_hub
import nbformat
import numpy as np
import pytest
import typer
from nbclient import NotebookClient
from PIL import Image

from monai_ext.bundle import find_bundle, list_bundles, read_metadata, write_demo_data
from monai_ext.cli.main import app, main
from monai_ext.losses import MultiLevelLoss
from monai_ext.metrics import Scoring
from monai_ext.phantoms import histology_phantom
from monai_ext.transforms import DCGMMNormalize, MacenkoNormalize, SlideCRFSettings
from tests.demo_data import write_small_demo_data
from tools.make_api_reference import format_constructor, generate_pages

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("bundles/*/docs/README.md"))]
NOTEBOOKS = sorted(ROOT.glob("tutorials/*.ipynb"))
COMMANDS = typer.main.get_command(app).commands
SHORT_TRAINING = ["--set", "epochs=1", "--set", "steps_per_epoch=2", "--set", "minutes=null"]


def format_path(path):
    return path.relative_to(ROOT).as_posix()


def list_code_blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())


def list_commands(page):
    text = "".join(code for language, code in list_code_blocks(page) if language != "python").replace("\\\n", "")
    return [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("monai-ext ")]


def write_example_files(page):
    """Write each JSON block that follows a line ending in "`NAME.json`:" to the working directory."""
    for name, content in re.findall(r"(?ms)`(\w+\.json)`:\n\n```json\n(.*?)^```", page.read_text()):
        Path(name).write_text(content)


def is_synopsis(words):
    return any(re.search(r"\b(BUNDLE|INPUT|DATA|RUN|OUT)\b", word) for word in words)


def needs_h5py(words):
    return words[0] == "embed" or words[:2] == ["msi", "export"] or "slide_classification_mil" in words


def test_api_reference_is_current():
    pages = generate_pages()
    assert {path: path.read_text() for path in ROOT.glob("docs/api/*")} == pages, "run: make docs"


@pytest.mark.parametrize("class_", [DCGMMNormalize, MacenkoNormalize, MultiLevelLoss, Scoring, SlideCRFSettings])
def test_api_reference_shows_constructor_parameters(class_):
    actual = re.findall(r"(?:\(|, )(\w+)", format_constructor(class_))
    assert actual == list(inspect.signature(class_).parameters)


def test_link_targets_exist():
    for page in [*PAGES, *NOTEBOOKS, *ROOT.glob("docs/api/*"), *ROOT.glob("tutorials/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{format_path(page)}: {file}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], format_path(
                    page
                )


def test_documented_options_exist():
    for page in PAGES:
        for command, *words in list_commands(page):
            handler = COMMANDS[command].commands[words[0]] if command == "msi" else COMMANDS[command]
            known_options = {option for parameter in handler.params for option in parameter.opts}
            assert set(re.findall(r"(?<![\w=-])--?[a-z][\w-]*", " ".join(words))) <= known_options, format_path(page)


@pytest.fixture(scope="module")
def get_demo_data(tmp_path_factory):
    """A function that returns the demo's data list for a built-in bundle or a run of one."""
    names_by_task, data_lists = {read_metadata(name)["task"]: name for name in list_bundles()}, {}

    def get_data_list(bundle):
        name = names_by_task[read_metadata(bundle)["task"]]
        if name not in data_lists:
            write_data = write_demo_data if name == "msi_tumor_classification" else write_small_demo_data
            data_lists[name] = write_data(name, tmp_path_factory.mktemp(name), patients=6)
        return str(data_lists[name])

    return get_data_list


def adapt_command(words, get_demo_data):
    """Replace the command's inputs with the bundle's phantoms, and limit any training to two steps."""
    command, line = words[0], re.sub(r" --minutes \S+", "", shlex.join(words))
    words = shlex.split(line)
    first_option_index = next((index for index, word in enumerate(words) if word.startswith("-")), len(words))
    if command == "normalize":
        words[1:first_option_index] = ["reference.png", "slide.svs"]
    elif command == "inspect" and not Path(words[1]).exists():
        words[1] = get_demo_data("lesion_2d_segmentation")
    elif command == "compare-stains":
        words[1] = get_demo_data("he_stain_dcgmm")
    elif command == "msi":
        words[2:first_option_index] = [
            str(Path(get_demo_data("msi_tumor_classification")).with_name("section00.imzML"))
        ]
    elif command in ("train", "infer", "evaluate", "crossval"):
        words[2:first_option_index] = [get_demo_data(find_bundle(words[1]))]
    if words[:2] == ["infer", "volume_vnet_segmentation"]:  # its weights are for MR, and its phantoms are CT
        words += ["--set", "check_modality=false"]
    if command == "crossval":
        words += ["--folds", "2", "--repeats", "1"]
    if command not in ("train", "crossval", "demo"):
        return words
    has_pretraining = len(words) > 1 and '"pretrained"' in (find_bundle(words[1]) / "configs/train.json").read_text()
    return words + SHORT_TRAINING + ["--set", "pretrained=false"] * has_pretraining


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=format_path)
def test_examples_run(page, get_demo_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    Image.fromarray(np.moveaxis(histology_phantom().image, 0, -1)).save("reference.png")
    Path("slide.svs").symlink_to(Path(get_demo_data("lymph_node_metastasis_wsi")).with_name("patient_000_node_0.tif"))
    write_example_files(page)
    for words in list_commands(page):
        if "onnx" in words and not importlib.util.find_spec("onnxruntime"):
            continue
        if needs_h5py(words) and not importlib.util.find_spec("h5py"):
            continue
        if not is_synopsis(words):
            with pytest.raises(SystemExit) as exit_:
                main(adapt_command(words, get_demo_data))
            assert exit_.value.code == 0, f"{shlex.join(words)}\n{capsys.readouterr().err}"
    namespace = {}
    for language, code in list_code_blocks(page):
        if language == "python" and ("embed_slides" not in code or importlib.util.find_spec("h5py")):
            exec(code, namespace)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=format_path)
def test_notebook_runs_and_outputs_an_image(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not re.findall(r"(?m)^.*(?:^error: |: failed: ).*", "".join(output.get("text", "") for output in outputs))
