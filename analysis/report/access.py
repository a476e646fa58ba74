"""Who may read the live pages: the user who runs the collector, and whoever has its token."""

import contextlib
import hmac
import os
from email.message import Message
from http.cookies import CookieError, SimpleCookie
from pathlib import Path

_SOCKET_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")


def is_own(client_port: int, server_port: int) -> bool:
    """Whether a connection from this machine comes from a process of our own user. Only Linux tells."""
    for table in filter(Path.exists, _SOCKET_TABLES):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, *_, owner, _, inode = line.split()[:10]
            is_client = local.endswith(f"0100007F:{client_port:04X}") and remote.endswith(f"0100007F:{server_port:04X}")
            if is_client and inode != "0":  # a socket that its process has closed is listed as root's
                return int(owner) == os.geteuid()
    return False


def cookie_name(port: int) -> str:
    """A browser sends a host's cookies to all of its ports."""
    return f"nodetrace-{port}"


def has_token(token: str, from_query: str, headers: Message, port: int) -> bool:
    given = [from_query, headers.get("Authorization", "").partition(" ")[2]]
    with contextlib.suppress(CookieError):  # another program on localhost has set one that Python cannot read
        given += [
            morsel.value
            for name, morsel in SimpleCookie(headers.get("Cookie", "")).items()
            if name == cookie_name(port)
        ]
    return any(hmac.compare_digest(text.encode(errors="replace"), token.encode()) for text in given)
