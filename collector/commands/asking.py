"""Asks a daemon a question, for the commands that talk to one."""

from typing import Any

_TIMEOUT_S = 5.0


def ask(endpoint: str, kind: str, **fields: Any) -> dict[str, Any]:
    from tracer.protocol import endpoints, keys

    answer = endpoints.ask(endpoints.parse_endpoint(endpoint), kind, _TIMEOUT_S, **fields)
    if answer is None:
        doubt = f", or {keys.TOKEN_VARIABLE} is missing or wrong" if endpoint.startswith("tcp") else ""
        raise ConnectionError(f"no collector answers at {endpoint}: `collector serve` is not running there{doubt}")
    if answer["type"] == "refusal":
        raise ValueError(f"the collector at {endpoint} refuses: {answer.get('refusal') or answer.get('trouble')}")
    return answer
