"""`pipeline("text-translation", model=...)`: `Translator` behind transformers' pipeline interface.

The package imports this file to register the task, so `Translator` and the loader are imported on use.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace
from typing import Any, Self

from transformers import AutoTokenizer, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from vanilla_transformer.errors import UserError

TASK = "text-translation"  # transformers 5 refuses the name "translation"
TEXTS_AT_ONCE = 256


def register_pipeline() -> None:
    PIPELINE_REGISTRY.register_pipeline(TASK, TranslationPipeline, StoredModel, type="text")
    # With this mark, saving a pipeline would ship it as remote code, which every user then has to trust.
    del TranslationPipeline._registered_impl


@dataclass
class StoredModel:
    """What `pipeline(model=PATH)` takes for the model's class. It only notes what to load.

    `pipeline` would answer a refusal here by loading again and burying the message in tracebacks, so the
    loading is left to `TranslationPipeline`.
    """

    path: str
    options: dict[str, Any]
    # `pipeline` reads these two before it hands the model over.
    device = None
    config = SimpleNamespace(_commit_hash=None)

    @classmethod
    def from_pretrained(cls, path: str, **options: Any) -> Self:
        unused = ("trust_remote_code", "code_revision")  # no code from the checkpoint is run
        kept = {name: value for name, value in options.items() if name[0] != "_" and name not in unused}
        if kept.get("revision"):  # `pipeline` attaches a commit to it, which for an adapter is its base's
            kept["revision"] = str(kept["revision"])
        return cls(path, kept)


class TranslationPipeline(Pipeline):
    """Takes the options of `Translator.translate`, and answers as transformers 4's pipeline did."""

    _load_tokenizer = False  # the loader reads it, with the model

    def __init__(self, model: Any, tokenizer: Any = None, **kwargs: Any) -> None:
        from vanilla_transformer.backends.devices import default_device
        from vanilla_transformer.checkpoints.loading import load_checkpoint
        from vanilla_transformer.translation.translator import LiveTranslator

        stored = model.options if isinstance(model, StoredModel) else {}
        if isinstance(tokenizer, str | tuple):  # a name, or a name and options
            name, options = (tokenizer, {}) if isinstance(tokenizer, str) else tokenizer
            hub_options = {key: stored[key] for key in ("revision", "token", "cache_dir") if key in stored}
            tokenizer = AutoTokenizer.from_pretrained(
                name, **{"trust_remote_code": False} | hub_options | options
            )
        if isinstance(model, StoredModel):
            model, tokenizer = load_checkpoint(model.path, tokenizer=tokenizer, **stored)
            if stored.get("device_map") is not None and not hasattr(model, "hf_device_map"):
                kwargs.setdefault("device", model.device)  # a map to one device leaves no other trace
        elif tokenizer is None:
            raise UserError("A model that is already loaded comes with no tokenizer: give tokenizer= too.")
        is_for_the_cpu = default_device().type == model.device.type == "cpu"
        if kwargs.get("device") is None and not hasattr(model, "hf_device_map") and is_for_the_cpu:
            kwargs["device"] = "cpu"  # transformers would take Apple's GPU
        super().__init__(model, tokenizer, **kwargs)
        self.translator = LiveTranslator(self.model, self.tokenizer)

    def __call__(self, inputs: str | Iterable[str], **kwargs: Any) -> Any:
        """A string or list gives a list of `{"translation_text": ...}`; other iterables are streamed."""
        # The stock loop pads tensors in the order given. Translator sorts by length and batches by itself.
        options = {"batch_size": self._batch_size, **self._forward_params}
        options.update(self._sanitize_parameters(**kwargs)[1])
        if isinstance(inputs, str):
            return self.run_single(inputs, {}, options, {})
        if isinstance(inputs, list | tuple):
            answers = (self.postprocess([found]) for found in self._forward(list(inputs), **options))
            return [answer[0] if len(answer) == 1 else answer for answer in answers]
        return self._stream(iter(inputs), options)

    def _stream(self, texts: Iterator[str], options: dict[str, Any]) -> Iterator[list[dict[str, str]]]:
        line = 1
        while chunk := list(islice(texts, max(TEXTS_AT_ONCE, options["batch_size"] or 0))):
            for translations in self._forward(chunk, first_line=line, **options):
                yield self.postprocess([translations])
            line += len(chunk)

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        options.pop("num_workers", None)  # there is no data loader
        options.pop("truncation", None)  # long text is split into sentences, never cut
        return {}, options, {}

    def preprocess(self, text: str) -> list[str]:
        return [text]

    def _forward(
        self, texts: list[str], num_return_sequences: int = 1, first_line: int = 1, **options: Any
    ) -> list[list[str]]:
        if num_return_sequences == 1:
            return [[text] for text in self.translator.translate(texts, first_line=first_line, **options)]
        ranked = self.translator.n_best(texts, num_return_sequences, log_probs=False, **options)
        return [[translation.text for translation in translations] for translations in ranked]

    def postprocess(self, outputs: list[list[str]]) -> list[dict[str, str]]:
        return [{"translation_text": text} for text in outputs[0]]
