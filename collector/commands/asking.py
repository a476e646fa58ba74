"""Asks a daemon a question, for the commands that talk to one."""

from typing import Any

_TIMEOUT_S = 5.0


def ask(endpoint: str, kind: str, **fields: Any) -> dict[str, Any]:
    from tracer.protocol import endpoints, keys

    answer = endpoints.ask(endpoints.parse_endpoint(endpoint), kind, _TIMEOUT_S, **fields)
    if answer is None:
        if endpoint.startswith("tcp"):
            cause = f"is not running there, is suspended or out of reach, or {keys.TOKEN_VARIABLE} is missing or wrong"
        elif endpoints.is_held(endpoints.parse_endpoint(endpoint)):
            cause = "is there, but suspended or very busy. After Ctrl-Z or SIGSTOP, `fg` or SIGCONT lets it go on"
        else:
            cause = "is not running there"
        raise ConnectionError(f"no collector answers at {endpoint}: `collector serve` {cause}")
    if answer["type"] == "refusal":
        raise ValueError(f"the collector at {endpoint} refuses: {answer.get('refusal') or answer.get('trouble')}")
    return answer
