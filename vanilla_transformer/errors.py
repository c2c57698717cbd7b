"""The one error that users are meant to see."""


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the fix; commands print it bare."""
