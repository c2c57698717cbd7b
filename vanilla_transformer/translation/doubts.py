"""What may be wrong with the translations of one call, gathered by cause and logged once."""

import logging

logger = logging.getLogger(__name__)

CUT = (
    "The translation of line {} reached the model's length limit, and may be incomplete: "
    "give shorter sentences, or set --max-new-tokens."
)
DIVIDED = "The text of line {} has a sentence too long for the model, which was translated in pieces."
UNKNOWN_IN_SOURCE = (
    "The text of line {} has characters that the model's vocabulary lacks, and so cannot read."
)
UNKNOWN_IN_TRANSLATION = (
    "The translation of line {} lacks something that the model's vocabulary cannot spell."
)


class Doubts:
    def __init__(self) -> None:
        self.lines: dict[str, tuple[int, int, int]] = {}  # by cause: the first line, the last, and how many

    def note(self, cause: str, line: int) -> None:
        """Lines come in order."""
        first, last, count = self.lines.get(cause, (line, 0, 0))
        self.lines[cause] = first, line, count + (line != last)

    def report(self) -> None:
        for cause, (first, _, count) in self.lines.items():
            logger.warning(cause.format(f"{first} and of {count - 1} more" if count > 1 else first))
