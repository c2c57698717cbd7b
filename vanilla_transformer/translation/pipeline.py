"""`pipeline("text-translation", model=...)`: `Translator` behind transformers' pipeline interface.

The package imports this file to register the task, so `Translator` is imported on use.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from transformers import AutoModelForSeq2SeqLM, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

TASK = "text-translation"  # transformers 5 refuses the name "translation"
TEXTS_AT_ONCE = 256


def register_pipeline() -> None:
    PIPELINE_REGISTRY.register_pipeline(TASK, TranslationPipeline, AutoModelForSeq2SeqLM, type="text")
    # With this mark, saving a pipeline would ship it as remote code, which every user then has to trust.
    del TranslationPipeline._registered_impl


class TranslationPipeline(Pipeline):
    """Takes the options of `Translator.translate`, and answers as transformers 4's pipeline did."""

    _load_tokenizer = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        from vanilla_transformer.translation.translator import LiveTranslator

        super().__init__(*args, **kwargs)
        self.translator = LiveTranslator(self.model, self.tokenizer)

    def __call__(self, inputs: str | Iterable[str], **kwargs: Any) -> Any:
        """A string or list gives a list of `{"translation_text": ...}`; other iterables are streamed."""
        # The stock loop pads tensors in the order given. Translator sorts by length and batches by itself.
        options = {"batch_size": self._batch_size, **self._forward_params}
        options.update(self._sanitize_parameters(**kwargs)[1])
        if isinstance(inputs, str):
            return self.run_single(inputs, {}, options, {})
        answers = self._stream(iter(inputs), options)
        if isinstance(inputs, list | tuple):
            return [answer[0] if len(answer) == 1 else answer for answer in answers]
        return answers

    def _stream(self, texts: Iterator[str], options: dict[str, Any]) -> Iterator[list[dict[str, str]]]:
        while chunk := list(islice(texts, max(TEXTS_AT_ONCE, options["batch_size"] or 0))):
            for translations in self._forward(chunk, **options):
                yield self.postprocess([translations])

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        options.pop("num_workers", None)  # there is no data loader
        options.pop("truncation", None)  # long text is split into sentences, never cut
        return {}, options, {}

    def preprocess(self, text: str) -> list[str]:
        return [text]

    def _forward(self, texts: list[str], num_return_sequences: int = 1, **options: Any) -> list[list[str]]:
        if num_return_sequences == 1:
            return [[text] for text in self.translator.translate(texts, **options)]
        options.pop("split_sentences", None)
        ranked = self.translator.n_best(texts, num_return_sequences, log_probs=False, **options)
        return [[translation.text for translation in translations] for translations in ranked]

    def postprocess(self, outputs: list[list[str]]) -> list[dict[str, str]]:
        return [{"translation_text": text} for text in outputs[0]]
