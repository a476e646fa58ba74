"""Runs a program under the tracer without editing it: python -m tracer [OPTIONS] train.py ARGS"""

import argparse
import importlib.util
import os
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import Any

from tracer import api, children
from tracer.core import settings

_MODES = ("level", "timing", "checked", "record", "costs")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tracer",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Runs your training script unchanged, and records what each node (a module's call or a "
        "parameter) does "
        "in each step (a minibatch). Without --level, --timing, --checked, --record or --costs, it records at "
        "level 1000. Afterwards, `collector show` prints the summary.",
        epilog="Example: python -m tracer --timing --run baseline train.py --epochs 3. "
        "Each option is also an environment variable: TRACER_DIR, TRACER_LEVEL and so on.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, option in settings.OPTIONS.items():
        actions: dict[type, Any] = {bool: argparse.BooleanOptionalAction, tuple: "append"}
        action = actions.get(type(option.default), "store")
        parser.add_argument(_flag(name), action=action, help=option.metadata["help"])
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as in `python -m`")
    parser.add_argument("program", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    return parser


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_words(texts: dict[str, str], chosen: dict[str, Any]) -> list[str]:
    """The flags as a command line for a child process, which may have another working directory."""
    words = []
    for name, value in chosen.items():
        if isinstance(value, bool):
            words.append(_flag(name if value else f"no_{name}"))
        else:
            words.append(f"{_flag(name)}={value if name == 'dir' else texts.get(name, value)}")
    return words


def main() -> None:
    parser = _parser()
    flags = vars(parser.parse_args())
    program, is_module = flags.pop("program"), flags.pop("is_module", False)
    if program[:1] == ["--"]:
        del program[0]
    if not program:
        parser.error("name the script to run")
    if not is_module and not os.path.isfile(program[0]):
        parser.error(f"there is no script {program[0]!r}")
    if is_module and not importlib.util.find_spec(program[0].partition(".")[0]):
        parser.error(f"there is no module {program[0]!r}")
    try:
        texts = {name: ",".join(value) if isinstance(value, list) else str(value) for name, value in flags.items()}
        chosen = {name: settings.checked(name, text, _flag(name)) for name, text in texts.items()}
        if not any(mode in chosen or os.environ.get(f"TRACER_{mode.upper()}") for mode in _MODES):
            chosen["level"] = settings.STATISTICS
        api.take_flags(chosen)
    except (TypeError, ValueError, OSError) as error:
        parser.error(str(error))
    children.pass_on(chosen, _as_words(texts, chosen))
    sys.argv = program
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
        _run_script(program[0])


def _run_script(path: str) -> None:
    """As `python SCRIPT` does. Unlike with runpy, its globals outlast its last line, for threads and `atexit`."""
    absolute = os.path.abspath(path)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = absolute
    module.__loader__ = loader = SourceFileLoader("__main__", absolute)
    exec(loader.source_to_code(loader.get_data(absolute), absolute), vars(module))


if __name__ == "__main__":
    main()
