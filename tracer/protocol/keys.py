"""The CURVE keys that guard a tcp endpoint, and the token that carries a sender's share of them."""

import base64
import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

TOKEN_VARIABLE = "TRACER_TOKEN"
"""Only a variable, since a flag would show in `ps` and be stored in the run."""
_TOKEN = re.compile(r"nt-[0-9A-Za-z_-]{86}")


class Token(NamedTuple):
    """Lets its holder talk to the daemon, but not pose as it. Keys are in Z85, as ZeroMQ takes them."""

    server_public: bytes
    client_secret: bytes

    def spell(self) -> str:
        return "nt-" + base64.urlsafe_b64encode(b"".join(map(z85.decode, self))).decode().rstrip("=")


class Keys(NamedTuple):
    server_secret: bytes
    client_secret: bytes

    @property
    def token(self) -> Token:
        return Token(zmq.curve_public(self.server_secret), self.client_secret)


def keys_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "nodetrace", "keys")


def own_keys() -> Keys:
    """This user's keys, made at the first use by the daemon or by a job, whichever comes first."""
    path = keys_path()
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft, contextlib.suppress(FileExistsError):
            draft.write(os.urandom(64))
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)  # unlike a rename, it cannot replace the keys of a process that was quicker
    if path.stat().st_mode & 0o077:
        raise PermissionError(f"other users can read {path}: chmod it to 600, or remove it to get a new token")
    if len(secrets := path.read_bytes()) != 64:
        raise ValueError(f"{path} is damaged: remove it to get a new token")
    return Keys(z85.encode(secrets[:32]), z85.encode(secrets[32:]))


def given_token() -> Token | None:
    if not (text := os.environ.get(TOKEN_VARIABLE, "").strip()):
        return None
    if not _TOKEN.fullmatch(text):
        raise ValueError(
            f"{TOKEN_VARIABLE} is not a valid token: paste the whole line that `collector serve --listen` printed"
        )
    raw = base64.urlsafe_b64decode(text.removeprefix("nt-") + "==")
    return Token(z85.encode(raw[:32]), z85.encode(raw[32:]))


def find_token() -> Token:
    try:
        return given_token() or own_keys().token
    except OSError:  # a job with no home: the collector turns it away, and its rows wait in the spool
        return Token(*zmq.curve_keypair())
