"""The one error that users are meant to see."""


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the fix; commands print it bare."""


def one_line(message: object) -> str:
    """Another library's error, or any text, as a line that can stand inside a message."""
    return " ".join(str(message).split())
