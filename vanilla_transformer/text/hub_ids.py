"""Telling a name on the Hugging Face Hub from a path."""

import re
from pathlib import Path

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)  # owner/name, and perhaps :config


def is_hub_id(name: str) -> bool:
    """A local folder with the owner's name hides the id, so that a mistyped path is not sent to the Hub."""
    return bool(HUB_ID.fullmatch(name)) and not Path(name).parent.is_dir()
