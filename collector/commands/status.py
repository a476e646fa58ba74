from collector.commands.asking import ask
from collector.commands.terminal import CollectorOption, JsonOption, print_json, say


def status(collector: CollectorOption = None, json: JsonOption = False) -> None:
    """Show a daemon's store, its senders, and what it has refused."""
    from tracer.protocol.endpoints import daemon_endpoint

    answer = ask(collector or daemon_endpoint(), "info")
    if json:
        print_json({name: answer[name] for name in ("dir", "host", "runs", "senders", "refusals")})
        return
    say(f"writing to {answer['dir']} on {answer['host']}")
    say(f"runs: {answer['runs']}, senders: {answer['senders']}")
    say("refused: " + (", ".join(f"{count:,} {kind}" for kind, count in answer["refusals"].items()) or "nothing"))
