"""Handles the API key, and makes the flags that restrict Triton's own APIs with it."""

import argparse
import hashlib
import os
import secrets
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from omni_backend.errors import StartError
from omni_backend.host.processes import RESTRICTED_HTTP_FLAG

KEY_VARIABLE = "OMNI_API_KEY"
KEY_HEADER = "omni-key"
# Triton's names for its groups of routes. The one other group, health, is always open.
CLIENT_APIS = ("inference", "metadata", "model-config", "statistics")
OPTIONAL_APIS = ("shared-memory", "logging", "trace")
ALL_APIS = (*CLIENT_APIS, *OPTIONAL_APIS, "model-repository")
RESTRICTED_GRPC_FLAG = "--grpc-restricted-protocol"


@dataclass(frozen=True)
class Access:
    """Says which of Triton's APIs clients may use, and with which key. The other APIs are closed to everybody."""

    key: str | None = field(default=None, repr=False)
    apis: Collection[str] = CLIENT_APIS

    def triton_flags(self) -> list[str]:
        closed = [api for api in ALL_APIS if api not in self.apis]
        # No header can hold a newline, so not even somebody who has read this flag can match it.
        unmatchable = f"{secrets.token_hex(8)}\n{secrets.token_hex(8)}"
        restrictions = [_restriction(closed, unmatchable)]
        if self.key:
            restrictions.append(_restriction(self.apis, _hashed(self.key)))
        flags = (RESTRICTED_HTTP_FLAG, RESTRICTED_GRPC_FLAG)
        return [f"{flag}={restriction}" for flag in flags for restriction in restrictions]


def _restriction(apis: Collection[str], value: str) -> str:
    return f"{','.join(apis)}:{KEY_HEADER}={value}"


def _hashed(key: str) -> str:
    """Hashes the key. Triton is given only the hash, because `ps` shows its flags."""
    return hashlib.sha256(key.encode()).hexdigest()


def key_headers(key: str | None) -> dict[str, str]:
    """Returns the headers that carry a key to Triton's HTTP port."""
    return {KEY_HEADER: _hashed(key)} if key else {}


def environment_with(key: str | None) -> dict[str, str]:
    """Returns a copy of this process's environment, in which the API key is replaced by `key`."""
    environment = dict(os.environ)
    environment.pop(KEY_VARIABLE, None)
    if key is not None:
        environment[KEY_VARIABLE] = key
    return environment


def key_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="omni", add_help=False)
    parser.add_argument("--api-key", help=f"the server's key (default: ${KEY_VARIABLE}, or none)")
    return parser


def checked_key(args: argparse.Namespace) -> str | None:
    """Returns the key from `--api-key`, or else from the environment."""
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is None:
        return None
    if not (key and key.isascii() and key.isprintable() and " " not in key):
        raise StartError(f"--api-key or {KEY_VARIABLE}: must be ASCII without spaces, and not empty")
    return key


def hide_key(arguments: Sequence[str]) -> None:
    """Restarts this process with the key of `--api-key` moved into its environment, where `ps` does not show it."""
    given, other_arguments = key_parser().parse_known_args(arguments)
    if given.api_key is not None:
        program = sys.orig_argv[: -len(arguments)]
        os.execve(sys.executable, [*program, *other_arguments], environment_with(given.api_key))
