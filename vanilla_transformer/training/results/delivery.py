"""From a trained model to its place in the output folder and on the Hub."""

from collections.abc import Callable
from pathlib import Path

from transformers import TrainingArguments

from vanilla_transformer.checkpoints.ownership import SUMMARY, read_json
from vanilla_transformer.checkpoints.publishing import write_whole
from vanilla_transformer.errors import UserError
from vanilla_transformer.training.processes import say
from vanilla_transformer.training.results import uploading, verdict
from vanilla_transformer.training.results.output import OutputFolder
from vanilla_transformer.training.results.resuming import list_checkpoints
from vanilla_transformer.training.results.selection import STARTING_WEIGHTS, describe

REJECTED = "rejected"


def stage(folder: OutputFolder, summary: verdict.Summary, write: Callable[[Path], None]) -> None:
    """Have `write` save the model for `deliver`, unless it is unfit to replace the one in the folder."""
    earlier = read_json(folder.path / SUMMARY)
    objection = verdict.objection_to_replacing(summary, earlier) if folder.holds_model else None
    if objection is None:
        folder.stage_final_model(write)
        return
    objection += f" The model in {folder.path} is unchanged."
    if verdict.reads_source(summary):  # it may have cost hours, as when a run diverges late
        write_whole(folder.path / REJECTED, write, overwrite=True)
        objection += f" This run's is in {folder.path / REJECTED}."
    folder.abandon()
    raise UserError(objection)


def deliver(
    folder: OutputFolder, arguments: TrainingArguments, hub_id: str | None, keep_checkpoints: bool
) -> verdict.Summary:
    """Safe to repeat, so a run that is killed here or fails to upload goes on from here."""
    files = folder.publish()
    summary = read_json(folder.path / SUMMARY)
    failure = verdict.failure(summary)
    if hub_id and not failure:
        may_replace = folder.overwrite and verdict.translates(summary)
        uploading.upload(folder.path, files, hub_id, arguments, may_replace)
    if not keep_checkpoints:
        folder.discard(list_checkpoints(folder.path))
    folder.release(finished=True)
    if failure:
        raise UserError(f"{failure} {folder.path} keeps {summary['weights']}, which --overwrite replaces.")
    if "scores_before" in summary:
        say(f"Before: validation {describe(summary['scores_before'])}")
    seen = ", on pairs that it has trained on" * (
        "scores_unseen" in summary and summary["weights"] != STARTING_WEIGHTS
    )
    say(f"Kept {summary['weights']}{seen}: validation {describe(summary['scores'])}")
    if not verdict.translates(summary):
        say(f"After {summary['steps']:,} steps the model does not translate yet: it needs a longer run.")
    say(f"Saved to {folder.path}" + (f" and uploaded to {hub_id}" if hub_id else ""))
    return summary
