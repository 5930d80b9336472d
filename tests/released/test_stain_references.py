"""A stain reference that a release fitted and saved still gives the same colors."""

from pathlib import Path

from .predictions import MAX_GRAY_LEVEL_ERROR, assert_predictions_match, read_output
from .releases import parametrize_releases


@parametrize_releases("method", lambda release: release.manifest["stain_references"]["methods"])
def test_saved_reference_gives_the_released_colors(release, method, run_cli, tmp_path):
    release.extract_archives(tmp_path, "references", "data_stain", "expected")
    source = Path(release.manifest["stain_references"]["source"])

    run_cli("normalize", source, "-o", "saved", "--method", method, "--reference", f"references/{method}.json")
    run_cli("normalize", source, "-o", "built_in", "--method", method)

    assert_predictions_match("saved", Path("expected", method))
    # Otherwise the comparison above would pass with the reference ignored.
    difference = read_output(Path("saved", source.name)).astype(int) - read_output(Path("built_in", source.name))
    assert abs(difference).mean() > MAX_GRAY_LEVEL_ERROR
