from collector.commands.asking import ask
from collector.commands.terminal import CollectorOption, JsonOption, print_json, say


def status(collector: CollectorOption = None, json: JsonOption = False) -> None:
    """Show the state of a `collector serve`. Gives its directory, its jobs, refused messages and write errors."""
    from tracer.protocol.endpoints import daemon_endpoint

    answer = ask(collector or daemon_endpoint(), "info")
    if json:
        print_json({name: answer.get(name) for name in ("dir", "host", "runs", "senders", "refusals", "trouble")})
        return
    say(f"writing to {answer['dir']} on {answer['host']}")
    if trouble := answer.get("trouble"):
        say(f"trouble: {trouble}")
    say(f"runs: {answer['runs']}, senders: {answer['senders']}")
    say("refused: " + (", ".join(f"{count:,} {kind}" for kind, count in answer["refusals"].items()) or "nothing"))
