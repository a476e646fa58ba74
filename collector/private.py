"""A private collector, which the tracer starts as: python -P private.py DIRECTORY ENDPOINT PARENT_PID"""

import importlib.util
import os
import sys
from pathlib import Path


def main(directory: str, endpoint: str, parent: str) -> None:
    from collector.server import Server

    try:
        # The job prints what goes wrong here, as it does for any collector.
        with Server(Path(directory), log=lambda message: None) as server:
            server.open_store()
            server.listen(endpoint)
            server.serve(is_orphaned=lambda: os.getppid() != int(parent))
    except OSError as error:
        sys.exit(f"collector: {error}")
    finally:
        Path(endpoint.removeprefix("ipc://") + ".lock").unlink(missing_ok=True)


def _import_our(package: str) -> None:
    """PYTHONPATH may hold a user's own module of this name."""
    spec = importlib.util.spec_from_file_location(package, Path(__file__).parents[1] / package / "__init__.py")
    assert spec and spec.loader
    sys.modules[package] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[package])


if __name__ == "__main__":
    _import_our("tracer")
    _import_our("collector")
    main(*sys.argv[1:])
    os._exit(0)  # all is on disk, and the job is waiting
