"""A zip that a release published still installs, infers, loads and exports."""

from pathlib import Path

import monai.bundle
import pytest
import torch

from .predictions import assert_predictions_match
from .releases import parametrize_releases

pytestmark = [
    parametrize_releases("bundle", lambda release: [release.manifest["published"]["run"]]),
    # MONAI warns of every download from a URL and of every config that it loads.
    pytest.mark.filterwarnings("ignore:No hash value provided", "ignore:parsing config_file"),
]


@pytest.fixture
def published(release, tmp_path):
    release.extract_archives(tmp_path, "published")
    name, archive = release.manifest["published"]["name"], tmp_path / release.manifest["published"]["archive"]
    monai.bundle.download(name=name, url=archive.as_uri(), bundle_dir="zoo", progress=False)
    return Path("zoo", name)


def test_published_bundle_infers_the_released_predictions(release, bundle, published, run_cli, tmp_path):
    entry = release.extract_run(tmp_path, bundle)
    run_cli("infer", published, *entry["inputs"], "-o", "out", settings=entry["inference_settings"])

    assert_predictions_match("out", Path("expected", bundle))


def test_monai_loads_the_published_weights(bundle, published):
    network = monai.bundle.load(published.name, bundle_dir=published.parent, device="cpu")

    torch.testing.assert_close(network.state_dict(), torch.load(published / "models/model.pt", weights_only=True))


@pytest.mark.slow
def test_published_bundle_exports(bundle, published, run_cli):
    run_cli("export", published, "--format", "pt2", "-o", "model.pt2")

    network = monai.bundle.load(published.name, bundle_dir=published.parent, device="cpu").eval()
    image = torch.randn(2, 1, 64, 64)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(image), network(image), rtol=1e-3, atol=1e-3)
