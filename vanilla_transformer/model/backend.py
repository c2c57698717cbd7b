"""What runs a model. This backend runs its code just as it is written, on torch's operators."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .decoding import Decoding
from .probing import is_compiling
from .steps import TorchDecoding


class Backend:
    def standing_in(self, model: Any, loss_only: bool = False) -> AbstractContextManager:
        """Around a forward pass: inside, faster code may stand in for parts of the model."""
        return nullcontext()

    def needs_fixed_shapes(self) -> bool:
        """One whole graph is being captured, so the tokens cannot be packed."""
        return is_compiling()

    def outside_graphs(self, function: Any) -> Any:
        """The function, which a compiler may be told to leave to the stand-ins."""
        return function

    def decoding(self, model: Any) -> Decoding:
        """What runs one search, on the model's present weights."""
        return TorchDecoding(model, "the package is not imported")
