from pathlib import Path


def list_outputs(directory):
    """List the files under `directory` as sorted relative paths, including hidden ones but not the result record."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file() and not path.match(".results*")]
    return sorted(path.relative_to(directory).as_posix() for path in paths)
