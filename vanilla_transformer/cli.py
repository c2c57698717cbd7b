"""The command line. Each command parses its options and calls one public function, imported on use."""

import argparse
import difflib
import io
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from vanilla_transformer.errors import UserError
from vanilla_transformer.files import outliving_readers, silence
from vanilla_transformer.training.plan.option_names import field_defaults

PROGRAM = "vanilla-transformer"
PRESETS = ["tiny", "small", "base", "big"]  # the config has them too, but importing it takes seconds


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a locale's code page cannot hold every language
    try:
        options = vars(parse(argv))
        command = options.pop("command")
        with outliving_readers(stdout=command is not translate):
            command(**options)
            sys.stdout.flush()
    except BrokenPipeError as error:
        if argv[0] != "translate":
            return fail(str(error))
        silence(sys.stdout)  # the reader has all the translations it wants, as with `| head`
    except KeyboardInterrupt:
        return 130
    except UserError as error:
        return fail(str(error))
    except OSError as error:
        return fail(f"{error}. Check the path, its permissions and the free space.")
    return 0


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Help and mistyped names are answered before anything slow to import is needed."""
    if "train" not in argv[:1]:
        return build_parser().parse_args(argv)
    with suppress(OSError):  # transformers was installed without its source
        build_parser(untyped_trainer_arguments(), lenient=True).parse_args(argv)
    return build_parser(trainer_arguments()).parse_args(argv)


def fail(message: str) -> int:
    print(f"{PROGRAM}: error:", *message.splitlines(), file=sys.stderr)
    return 1


def train(model_settings: Sequence[tuple[str, Any]] = (), **options: Any) -> None:
    from vanilla_transformer.training.run import train

    train(model_settings=dict(model_settings) or None, **options)


def translate(checkpoint: str, file: str = "-", **options: Any) -> None:
    from vanilla_transformer.translation.translator import Translator

    loading = {name: options.pop(name) for name in ("precision", "device", "revision") if name in options}
    translator = Translator.from_pretrained(checkpoint, **loading)
    translator.translate_file(sys.stdin.buffer if file == "-" else file, **options)


def evaluate(as_json: bool = False, **options: Any) -> None:
    from vanilla_transformer.translation.metrics import evaluate

    scores = evaluate(**options)
    if as_json:
        print(json.dumps(scores))
    else:
        print(f"BLEU {scores['bleu']:6.2f}  {scores['bleu_signature']}")
        print(f"chrF {scores['chrf']:6.2f}  {scores['chrf_signature']}")
        if "against" in scores:
            from vanilla_transformer.translation.comparing import describe

            print(describe(scores, options["against"]))


def serve(**options: Any) -> None:
    from vanilla_transformer.serving.run import serve

    serve(**options)


def demo(**options: Any) -> None:
    from vanilla_transformer.training.demo import run_demo

    run_demo(**options)


def convert(**options: Any) -> None:
    from vanilla_transformer.convert.run import convert

    convert(**options)
    print(f"Wrote {options['destination']}")


def inspect(**options: Any) -> None:
    from vanilla_transformer.plots.report import write_report

    write_report(**options)
    print(f"Wrote {options['output']}")


def average(**options: Any) -> None:
    from vanilla_transformer.checkpoints.averaging import average_checkpoints

    average_checkpoints(**options)
    print(f"Wrote {options['output']}")


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and passes on only the options given, so defaults live in one place."""

    def __init__(self, lenient: bool = False, **settings: Any) -> None:
        """A lenient parser ignores spare values, as it does not know how many an untyped option takes."""
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)
        self.lenient = lenient

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, unknown = super().parse_known_args(args, namespace)
        unknown = [word for word in unknown if word.startswith("-") or not self.lenient]
        if unknown:
            name = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
            similar = difflib.get_close_matches(name, self._option_string_actions, n=1, cutoff=0.75)
            self.error(f"unknown argument {name}" + (f" (did you mean {similar[0]}?)" if similar else ""))
        return options, unknown


def build_parser(more_train_options: argparse.ArgumentParser | None = None, lenient: bool = False) -> Parser:
    parser = Parser(prog=PROGRAM, description="Train, use and look inside the original Transformer.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(command: Callable[..., None], summary: str, **settings: Any) -> Callable[..., Any]:
        subparser = commands.add_parser(command.__name__, help=summary, description=summary, **settings)
        subparser.set_defaults(command=command)
        return subparser.add_argument

    add = add_command(
        train,
        "Train a translation model on a parallel corpus.",
        epilog="The fields of the printed plan and of Seq2SeqTrainingArguments are options too, "
        "such as --batch-tokens 4000, --max-steps 1000 or --seed 1.",
        parents=[more_train_options] if more_train_options else [],
        lenient=lenient,
        conflict_handler="resolve",
    )
    add_corpus_options(add, nargs="+")
    add("--directions", nargs="+", metavar="SOURCE:TARGET", help="train one model for all of these")
    add(
        "--weights", nargs="+", type=float, metavar="X", help="how often each corpus is seen (default: alike)"
    )
    add(
        "--monolingual",
        metavar="FILE",
        help="text in the target language, to back-translate and train on too",
    )
    add(
        "--keep",
        nargs="+",
        metavar="RULE",
        help="turn off: copies, turned, language, repeats, validation, shifts or all",
    )
    add("--left-out", metavar="FILE", help="list the pairs that those rules leave out, as JSON Lines")
    add("--output", "--output-dir", "--output_dir", required=True, metavar="DIR", help="the model's folder")
    add(
        "--validation",
        nargs="+",
        action="extend",
        metavar="CORPUS",
        help="default: pairs held out from the corpus",
    )
    add("--preset", choices=PRESETS, help="the model's size (default: one that suits the corpus)")
    add("--max-minutes", type=float, metavar="N", help="fit the whole schedule into this time")
    add("--recipe", choices=["default", "paper"], help="paper: optimiser, schedule and batches as published")
    add("--from", dest="from_checkpoint", metavar="CHECKPOINT", help="fine-tune this folder or Hub id")
    add_revision_option(add, "the model to fine-tune")
    add_language_tag_option(add)
    add("--vocab-size", type=positive, metavar="N", help="default: one that suits the corpus")
    add(
        "--set",
        dest="model_settings",
        action="append",
        type=setting,
        metavar="FIELD=VALUE",
        help="a field of the model's config, such as dropout=0.2; may be repeated",
    )
    add("--overwrite", action="store_true", help="replace a model that is already in DIR or on the Hub")
    add(
        "--push-to-hub", action="store_true", help="upload the result privately (name it with --hub-model-id)"
    )

    add = add_command(translate, "Translate text line by line, or a document.")
    add_translator_options(add)
    add("file", nargs="?", metavar="FILE", help="default: standard input")
    add("--output", metavar="FILE", help="default: standard output")
    add("--overwrite", action="store_true", help="replace the output file if it exists")
    add("--encoding", help="the input's encoding (default: detected); the output is UTF-8")
    add("--target", metavar="LANGUAGE", help="for a model that writes several languages")
    add("--source", metavar="LANGUAGE", help="for a model that reads several languages")
    add("--format", metavar="NAME", help="such as po, html or text (default: by the file's ending)")
    add("--join-lines", action="store_true", help="join the lines of each hard-wrapped paragraph")
    add("--report", metavar="FILE", help="write each segment's confidence and flags as JSON Lines")
    add(
        "--n-best",
        type=positive,
        metavar="N",
        help="write the N best translations of each line as JSON Lines",
    )

    add = add_command(evaluate, "Score a model on a corpus with sacreBLEU and chrF.")
    add_translator_options(add)
    add_corpus_options(add)
    add("--split", help="which part of a corpus that has several (default: test)")
    add("--tokenize", metavar="NAME", help="BLEU's tokenizer, none for tokenised text (default: 13a or zh)")
    add("--against", metavar="DIR", help="another model, to compare by paired bootstrap")
    add("--output", metavar="FILE", help="save the translations, one a line")
    add("--overwrite", action="store_true", help="replace that file if it exists")
    add("--json", dest="as_json", action="store_true", help="print one JSON object")

    add = add_command(serve, "Serve models to browsers and tools, with LibreTranslate's API.")
    add("checkpoints", nargs="+", metavar="MODEL", help="a model's folder or Hub id")
    add("--host", metavar="ADDRESS", help="default: 127.0.0.1, which only this machine can reach")
    add("--port", type=int, metavar="N", help="default: 5000; 0 takes any free one")
    add("--api-key", metavar="KEY", help="which clients must send (default: $VANILLA_TRANSFORMER_API_KEY)")
    add("--no-api-key", action="store_true", help="need no key, although other machines can reach it")
    add("--allow-origin", action="append", metavar="URL", help="another site whose pages may use it")
    add("--allow-host", action="append", metavar="NAME", help="a name under which it is reached")
    add_engine_options(add)

    add = add_command(demo, "Train and try a small English-Chinese model, with no download.")
    add("--output", metavar="DIR", help="the model's folder")
    add("--overwrite", action="store_true", help="replace a model that is already in DIR")

    add = add_command(convert, "Import a Marian (OPUS-MT) checkpoint, or export one of ours.")
    add("source", metavar="SOURCE", help="a folder or Hub id")
    add("destination", metavar="DEST", help="the folder to write")
    add("--to", choices=["marian", "ctranslate2"], help="export to this format")
    add_revision_option(add)
    add("--overwrite", action="store_true", help="replace a model that is already in DEST")

    add = add_command(inspect, "Write a page that follows one sentence through a model.")
    add("checkpoint", metavar="DIR", help="a model's folder or Hub id")
    add("sentence", metavar="SENTENCE")
    add("--target", metavar="TRANSLATION", help="inspect this translation, not the model's own")
    add_revision_option(add)
    add("--output", default="report.html", metavar="FILE", help="default: report.html")

    add = add_command(average, "Average the weights of several checkpoints.")
    add("paths", nargs="+", metavar="CHECKPOINT")
    add("--output", required=True, metavar="DIR", help="the folder to write")
    add("--overwrite", action="store_true", help="replace a model that is already in DIR")
    return parser


def add_corpus_options(add: Callable[..., Any], **several: Any) -> None:
    add(
        "corpus",
        metavar="CORPUS",
        help="a file, a prefix (train for train.en and train.de) or a dataset",
        **several,
    )
    add("--source", metavar="LANGUAGE", help="the language or column to translate from")
    add("--target", metavar="LANGUAGE", help="the language or column to translate into")
    add("--encoding", help="the corpus's encoding (default: detected)")


def add_translator_options(add: Callable[..., Any]) -> None:
    add("checkpoint", metavar="DIR", help="a model's folder or Hub id")
    add_engine_options(add)
    add("--batch-size", type=positive, metavar="N", help="sentences in a batch (default: automatic)")
    add("--max-new-tokens", type=positive, metavar="N", help="for each sentence (default: the checkpoint's)")
    add("--progress", action=argparse.BooleanOptionalAction, help="default: a bar on a terminal only")
    add("--no-split-sentences", dest="split_sentences", action="store_false", help="translate lines whole")
    add(
        "--beam-margin",
        type=float,
        metavar="X",
        help="drop hypotheses this many nats behind the best: faster, but may change results (default: off)",
    )
    add("--raw", action="store_true", help="give exactly the model's own output for each line")
    add_language_tag_option(add)
    add_revision_option(add)


def add_engine_options(add: Callable[..., Any]) -> None:
    add("--num-beams", type=positive, metavar="N", help="1 is greedy (default: the checkpoint's)")
    add("--glossary", metavar="FILE", help="terms to enforce, in any corpus format")
    add("--memory", metavar="CORPUS", help="translations to return for exact matches")
    add("--precision", choices=["fp32", "bf16", "int8"], help="default: fp32")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def add_language_tag_option(add: Callable[..., Any]) -> None:
    add("--language-tag", metavar="TAG", help="for a model that writes several languages, such as '>>fra<<'")


def add_revision_option(add: Callable[..., Any], of: str = "the model") -> None:
    add("--revision", metavar="NAME", help=f"the branch, tag or commit of {of}, if it is on the Hub")


def untyped_trainer_arguments() -> argparse.ArgumentParser:
    """The options of `trainer_arguments` by name only, spelled as HfArgumentParser spells them."""
    parser = Parser(add_help=False)

    def add(name: str, **settings: Any) -> None:
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, help=argparse.SUPPRESS, **settings)

    for name, default in field_defaults().items():
        add(name, nargs="?")
        if default is True:
            add(f"no_{name}", action="store_false")
    return parser


def trainer_arguments() -> argparse.ArgumentParser:
    """The plan's and Trainer's fields with their types, but no defaults: those are the recipe's to choose."""
    from transformers import HfArgumentParser, Seq2SeqTrainingArguments

    from vanilla_transformer.training.plan.recipes import Plan

    parser = HfArgumentParser([Plan, Seq2SeqTrainingArguments], add_help=False, conflict_handler="resolve")
    for action in parser._actions:
        action.default = action.help = argparse.SUPPRESS
        action.required = False
        if getattr(action.type, "__origin__", action.type) is dict:
            action.type = json.loads
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def setting(text: str) -> tuple[str, Any]:
    field, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected FIELD=VALUE, not {text!r}")
    try:
        return field, json.loads(value.lower())
    except ValueError:
        return field, value
