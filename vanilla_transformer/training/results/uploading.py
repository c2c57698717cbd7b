"""Upload a finished model to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from transformers import TrainingArguments

from vanilla_transformer.errors import UserError


def create_repository(folder: Path, arguments: TrainingArguments) -> str:
    """Called before training, so that a missing token costs seconds and not the whole run. Returns the id."""
    name = arguments.hub_model_id or folder.resolve().name
    with _talking_to_hub(f"Cannot create {name} on the Hub"):
        api = HfApi(token=arguments.hub_token)
        hub_id = api.create_repo(name, private=arguments.hub_private_repo, exist_ok=True).repo_id
        if arguments.hub_revision:
            api.create_branch(hub_id, branch=arguments.hub_revision, exist_ok=True)
    return hub_id


def upload(folder: Path, files: list[str], hub_id: str, arguments: TrainingArguments) -> None:
    """Only the named files go: not checkpoints, logs or anything else that the user keeps in the folder."""
    with _talking_to_hub(f"The model is saved in {folder}, but uploading it to {hub_id} failed"):
        HfApi(token=arguments.hub_token).create_commit(
            hub_id,
            [CommitOperationAdd(name, folder / name) for name in files],
            commit_message="Add the trained model",
            revision=arguments.hub_revision,
        )


@contextmanager
def _talking_to_hub(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        cause = " ".join(str(error).split())
        raise UserError(
            f"{failure} ({cause}). Check the connection, --hub-model-id and `hf auth login`, "
            "then repeat the command."
        ) from error
