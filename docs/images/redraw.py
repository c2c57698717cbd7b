"""Redraw this folder's pictures by running the walkthrough's snippets.

Start it in a folder where `vanilla-transformer demo --output runs/demo` has run.
"""

import re
import tempfile
from contextlib import chdir
from pathlib import Path

from PIL import Image

IMAGES = Path(__file__).resolve().parent

runs = Path("runs").resolve()
with tempfile.TemporaryDirectory() as folder, chdir(folder):
    Path("runs").symlink_to(runs)
    namespace: dict[str, object] = {}
    walkthrough = (IMAGES.parent / "walkthrough.md").read_text(encoding="utf-8")
    for snippet in re.findall(r"^```python\n(.*?)^```", walkthrough, re.DOTALL | re.MULTILINE):
        exec(snippet, namespace)
    for picture in Path().glob("*.png"):
        with Image.open(picture) as image:  # a palette makes the file a third of the size
            image.convert("RGB").quantize(256).save(IMAGES / picture.name, optimize=True)
