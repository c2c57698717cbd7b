"""Work that only the first of several processes does."""

from collections.abc import Callable

from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm

from vanilla_transformer.errors import UserError


def on_main_process[Result](work: Callable[[], Result]) -> Result:
    """Do `work` once. Every process gets its result, or its `UserError`."""
    outcome: list = [None]
    if PartialState().is_main_process:
        try:
            outcome = [work()]
        except UserError as error:
            outcome = [error]
    (result,) = broadcast_object_list(outcome)
    if isinstance(result, UserError):
        raise result
    return result


def say(line: str) -> None:
    """Print once, above the progress bar."""
    if PartialState().is_main_process:
        with tqdm.external_write_mode():
            print(line, flush=True)
