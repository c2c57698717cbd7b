"""Telling a name on the Hugging Face Hub from a path."""

import re
from pathlib import Path

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)  # owner/name, and perhaps :config


def is_hub_id(name: str) -> bool:
    """A folder or zip with the owner's name hides the id, so that a local path is never made public."""
    return bool(HUB_ID.fullmatch(name)) and not Path(name).parent.exists()
