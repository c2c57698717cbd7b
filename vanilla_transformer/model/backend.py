"""What runs a model. This backend runs its code just as it is written, on torch's operators."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .decoding import Decoding
from .steps import TorchDecoding


class Backend:
    def standing_in(self, model: Any, loss_only: bool = False) -> AbstractContextManager:
        """Around a forward pass: inside, faster code may stand in for parts of the model."""
        return nullcontext()

    def decoding(self, model: Any) -> Decoding:
        """What runs one search, on the model's present weights."""
        return TorchDecoding(model, "the package is not imported")
