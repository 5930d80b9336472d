def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def get_skipped_files(caplog, root):
    return {
        path.relative_to(root).as_posix(): reason
        for record in caplog.records
        for path, reason in getattr(record, "skipped_files", {}).items()
    }
