"""Checkpoints of a run in progress: each is whole, or it is not used."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from vanilla_transformer.checkpoints.averaging import WeightAverage
from vanilla_transformer.data.cache import file_digest
from vanilla_transformer.errors import UserError
from vanilla_transformer.training.plan.recipes import Plan
from vanilla_transformer.training.plan.schedule import NO_STEP_LIMIT, Schedule
from vanilla_transformer.training.results.selection import Selection

MANIFEST, RUN_STATE = "manifest.json", "run_state.pt"


@dataclass
class RunState:
    """What a checkpoint holds beyond Trainer's own files."""

    plan: Plan
    schedule: Schedule
    selection: Selection
    notes: dict[str, Any] = field(
        default_factory=dict
    )  # the scores before fine-tuning, and back-translations

    @classmethod
    def new(cls, plan: Plan) -> Self:
        return cls(plan, Schedule(last_step=plan.max_steps or NO_STEP_LIMIT), Selection())

    @classmethod
    def load(cls, checkpoint: Path) -> Self:
        saved = torch.load(checkpoint / RUN_STATE, map_location="cpu", weights_only=True)
        selection = saved["selection"] | {"average": WeightAverage(**saved["selection"]["average"])}
        return cls(
            Plan(**saved["plan"]),
            Schedule(**saved["schedule"]),
            Selection(**selection),
            saved.get("notes", {}),
        )

    def save(self, checkpoint: Path) -> None:
        torch.save(asdict(self), checkpoint / RUN_STATE)


def list_checkpoints(output: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in output.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def is_ours(checkpoint: Path) -> bool:
    """The stock Trainer names its checkpoints as we do, but writes neither of these files."""
    return (checkpoint / RUN_STATE).exists() or (checkpoint / MANIFEST).exists()


def seal(checkpoint: Path) -> None:
    """Record what the folder holds, so that a file lost, cut short or swapped later is noticed."""
    digests = {file.name: file_digest(file) for file in sorted(checkpoint.iterdir())}
    (checkpoint / MANIFEST).write_text(json.dumps(digests, indent=2), encoding="utf-8")


def last_whole_checkpoint(output: Path) -> Path | None:
    checkpoints = list_checkpoints(output)
    whole = next(filter(_is_whole, reversed(checkpoints)), None)
    if checkpoints and whole is None:
        raise UserError(
            f"{checkpoints[-1]} is damaged, and none before it is whole: delete them to start again."
        )
    return whole


def _is_whole(checkpoint: Path) -> bool:
    try:
        digests = json.loads((checkpoint / MANIFEST).read_text(encoding="utf-8"))
        return all(file_digest(checkpoint / name) == digest for name, digest in digests.items())
    except OSError, ValueError:
        return False
