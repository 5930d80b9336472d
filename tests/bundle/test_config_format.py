"""The configs are laid out for users to edit."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.bundle import list_bundles
from monai_ext.bundle.config_format import format_config
from tools.make_settings_reference import PAGE, generate_page

SCALARS = st.none() | st.booleans() | st.integers() | st.text() | st.text().map("@".__add__)
JSON_VALUES = st.recursive(SCALARS, lambda items: st.lists(items) | st.dictionaries(st.text(), items), max_leaves=20)
WIRING_IDS = {"pretrain", "feature_embedding", "with_crf", "needs_probabilities", "labelled_postprocessing"}


@given(st.dictionaries(st.text(), JSON_VALUES))
def test_formatted_config_parses_to_its_content(config):
    assert json.loads(format_config(config)) == config


@pytest.mark.parametrize("name", ["train", "inference", "evaluate"])
@pytest.mark.parametrize("bundle", list_bundles())
def test_settings_are_described_and_precede_the_network(bundle, name):
    config = json.loads((list_bundles()[bundle] / "configs" / f"{name}.json").read_text())
    literals = {
        key for key, value in config.items() if not isinstance(value, dict | list) and str(value)[0] not in "$@"
    }
    assert literals - WIRING_IDS <= config["_desc_"].keys()
    assert list(config)[: len(config["_desc_"]) + 2] == ["_desc_", *config["_desc_"], "network_def"]


def test_settings_reference_is_current():
    assert PAGE.read_text() == generate_page(), "run: make docs"
