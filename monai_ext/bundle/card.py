"""Write the model card of a training run. It contains no patient ID and no path, so it can be published."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_ext.bundle.location import read_metadata
from monai_ext.bundle.provenance import DATA_LICENSE, INHERITED_LICENSE_HEADER, read_license
from monai_ext.data import write_text
from monai_ext.visualize.report import format_number


def write_card(
    run: Path, results: Mapping[str, Any], resolved: Mapping[str, Any], training_summary: Mapping[str, Any]
) -> None:
    """Write ``docs/README.md`` in `run` from its metadata, its validation `results` and the `training_summary`."""
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader("monai_ext.bundle"), keep_trailing_newline=True)
    environment.filters.update(number=format_number, text=_escape_markdown)
    terms = read_license(run / DATA_LICENSE).removeprefix(INHERITED_LICENSE_HEADER)
    card = environment.get_template("card.md").render(
        training_summary, metadata=read_metadata(run), results=results, choices=json.dumps(resolved), terms=terms
    )
    write_text(run / "docs" / "README.md", card)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|])", r"\\\1", str(text))
