"""Publish a bundle on the Hugging Face Hub, or as a zip for MONAI's model zoo."""

import hashlib
import json
import re
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from monai.bundle import push_to_hf_hub

from monai_ext.bundle.devices import check_single_process
from monai_ext.bundle.location import METADATA, find_bundle
from monai_ext.bundle.release import RELEASE_PATTERNS, collect_release_files
from monai_ext.data import InputError, atomic_write, refuse_to_overwrite, write_text
from monai_ext.utils.files import StrPath

__all__ = ["Published", "publish_bundle"]


class Published(NamedTuple):
    """The `name` and `version` for ``monai.bundle download``, the size of each file, and the SHA-1 of a zip."""

    name: str
    version: str
    files: dict[str, int]
    checksum: str | None = None


def publish_bundle(
    bundle: StrPath, target: StrPath, version: str | None = None, public: bool = False, dry_run: bool = False
) -> Published:
    """Publish a bundle's license, card, configs, weights and training digests, and nothing else.

    Args:
        bundle: the name of a built-in bundle, or a bundle directory.
        target: ``OWNER/NAME`` on the Hub, or a file ``NAME.zip`` or ``NAME_vVERSION.zip``.
        version: by default the one in the zip's name, or else the metadata's. On the Hub it becomes a tag.
        public: make the repository public. If False, an existing public repository is rejected.
        dry_run: only check and list the files.
    """
    check_single_process("publishing")
    target = str(target)
    zip_match = re.fullmatch(r"(?P<name>.+?)(?:_v(?P<version>\d+\.\d+\.\d+))?\.zip", Path(target).name, re.IGNORECASE)
    if not (zip_match or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", target, re.ASCII)):
        raise InputError(f"{target}: is neither a Hugging Face repository, OWNER/NAME, nor a file NAME.zip")
    if zip_match and zip_match["version"] and (version := version or zip_match["version"]) != zip_match["version"]:
        raise InputError(f"{target}: the version in the file name differs from the requested version {version}")
    files = collect_release_files(find_bundle(bundle), version)
    version, sizes = json.loads(files[METADATA])["version"], {name: len(data) for name, data in files.items()}
    if zip_match:
        checksum = None if dry_run else _write_zip(Path(target), zip_match["name"], files)
        return Published(zip_match["name"], version, sizes, checksum)
    if not dry_run:
        _upload_files(target, files, version, public)
    return Published(target.partition("/")[2], version, sizes | {"README.md": sizes["docs/README.md"]})


def _write_zip(path: Path, name: str, files: dict[str, bytes]) -> str:
    checksum_path = path.with_name(f"{path.name}.sha1")
    refuse_to_overwrite([path, checksum_path], "choose another name or version")
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for file, data in files.items():
            entry = zipfile.ZipInfo(f"{name}/{file}")  # no timestamp, so that the checksum is reproducible
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    checksum = hashlib.sha1(path.read_bytes(), usedforsecurity=False).hexdigest()
    write_text(checksum_path, f"{checksum}  {path.name}\n")
    return checksum


def _upload_files(repo: str, files: dict[str, bytes], version: str, public: bool) -> None:
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.errors import HfHubHTTPError

    if get_token() is None:
        raise InputError("publishing requires a Hugging Face write token: run 'hf auth login', or set HF_TOKEN")
    hub = HfApi()
    try:
        if exists := hub.repo_exists(repo):
            # MONAI's upload would keep the repository's visibility, and leave an old tag on the old weights.
            if (is_public := not hub.repo_info(repo).private) != public:
                advice = "add --public to publish there" if is_public else "make it public in its settings first"
                raise InputError(f"{repo}: is {'public' if is_public else 'private'}; {advice}")
            if version in {tag.name for tag in hub.list_repo_refs(repo).tags}:
                raise InputError(f"{repo}: version {version} exists already; pass a new one with --version")
        stale_files = RELEASE_PATTERNS if exists else None  # such as the previous version's license terms
        with tempfile.TemporaryDirectory() as temporary_directory:
            for file, data in files.items():
                (path := Path(temporary_directory, "bundle", file)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            push_to_hf_hub(
                repo, "bundle", temporary_directory, private=not public, version=version, delete_patterns=stale_files
            )
    except HfHubHTTPError as error:
        cause = error.server_message or error.response.reason_phrase
        raise InputError(f"{repo}: the Hub returned HTTP {error.response.status_code}, {cause}") from error
