"""The file that `report` or `export` writes."""

from pathlib import Path


def check_output(path: Path) -> None:
    """Before the run is read, which can take long."""
    if str(path) == "-":
        raise ValueError("-o takes a file's name, and does not read - as the standard output")
    if path.is_dir():
        raise ValueError(f"-o takes a file's name, and {path} is a directory")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no directory {path.parent}")
