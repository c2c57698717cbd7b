"""Upload a finished model to the Hugging Face Hub: privately unless asked, and over nothing unless asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import RevisionNotFoundError
from transformers import TrainingArguments

from vanilla_transformer.errors import UserError, one_line

CREATED_WITH_REPOSITORY = {".gitattributes"}


def create_repository(folder: Path, arguments: TrainingArguments, overwrite: bool) -> str:
    """Called before training, so that a refusal costs seconds and not the whole run. Returns the id."""
    name = arguments.hub_model_id or folder.resolve().name
    with _talking_to_hub(f"Cannot create {name} on the Hub"):
        api = HfApi(token=arguments.hub_token)
        hub_id = api.create_repo(name, private=_is_private(arguments), exist_ok=True).repo_id
        if _inspect(api, hub_id, arguments) and not overwrite:
            raise UserError(
                f"{hub_id} on the Hub already holds a model or other files: "
                "choose another --hub-model-id, or add --overwrite."
            )
    return hub_id


def upload(
    folder: Path, files: list[str], hub_id: str, arguments: TrainingArguments, may_replace: bool
) -> None:
    """Only the named files go: not checkpoints, logs or anything else that the user keeps in the folder."""
    with _talking_to_hub(f"The model is saved in {folder}, but uploading it to {hub_id} failed"):
        api = HfApi(token=arguments.hub_token)
        clashes = _inspect(api, hub_id, arguments) & set(files)  # again, as a run may last for days
        if clashes and not may_replace:
            raise UserError(
                f"The model is saved in {folder}, but {hub_id} on the Hub holds a {min(clashes)}, which only "
                "--overwrite and a model that translates can replace: choose another --hub-model-id."
            )
        if arguments.hub_revision:
            api.create_branch(hub_id, branch=arguments.hub_revision, exist_ok=True)
        api.create_commit(
            hub_id,
            [CommitOperationAdd(name, folder / name) for name in files],
            commit_message="Add the trained model",
            revision=arguments.hub_revision,
        )


def _is_private(arguments: TrainingArguments) -> bool:
    return arguments.hub_private_repo is not False


def _inspect(api: HfApi, hub_id: str, arguments: TrainingArguments) -> set[str]:
    """Refuse a repository that is more public than asked for. Returns the files on the branch to write."""
    if _is_private(arguments) and not api.model_info(hub_id).private:
        raise UserError(
            f"{hub_id} on the Hub is public: make it private, choose another --hub-model-id, "
            "or publish with --hub-private-repo false."
        )
    try:
        return set(api.list_repo_files(hub_id, revision=arguments.hub_revision)) - CREATED_WITH_REPOSITORY
    except RevisionNotFoundError:
        return set()


@contextmanager
def _talking_to_hub(failure: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        raise UserError(
            f"{failure} ({one_line(error)}). Check the connection, --hub-model-id and `hf auth login`, "
            "then repeat the command."
        ) from error
