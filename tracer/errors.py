"""The exception of checked mode, in a file of its own so that `import tracer` stays quick."""


class AlarmError(Exception):
    """What `set_checked_mode(True, on_alarm="raise")` raises. Its text is the alarm's.

    Example:

        tracer.set_checked_mode(True, on_alarm="raise")
        try:
            train()
        except tracer.AlarmError as alarm:
            print(alarm.kind, alarm.node)
    """

    __module__ = "tracer"

    def __init__(self, message: str, kind: str | None = None, node: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.node = node
