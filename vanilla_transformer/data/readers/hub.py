"""Datasets on the Hugging Face Hub, or in the cache when the Hub cannot be reached."""

import contextlib
import logging
import re
import tempfile
from pathlib import Path

import datasets
from datasets.data_files import EmptyDatasetError
from datasets.exceptions import FileNotFoundDatasetsError
from datasets.load import DatasetModule, dataset_module_factory
from datasets.naming import camelcase_to_snakecase
from huggingface_hub import HfApi, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError

from vanilla_transformer.data.readers.columns import CorpusQuery
from vanilla_transformer.data.readers.dataset_layouts import (
    choose_config,
    dataset_pairs,
    language_pairs,
    loading,
)
from vanilla_transformer.data.readers.split_names import choose_split, split_names
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.text.hub_ids import is_hub_id

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
HUB_CORPUS = re.compile(r"(?P<name>[^:@]+)(?::(?P<config>[^:@]+))?(?:@(?P<revision>[^:@]+))?")


def is_hub_corpus(corpus: str) -> bool:
    parts = HUB_CORPUS.fullmatch(corpus)
    return bool(parts and is_hub_id(parts["name"]))


def read_hub(query: CorpusQuery, revision: str | None) -> datasets.Dataset:
    """`owner/name[:config][@revision]`. The default config is the one named after the two languages."""
    corpus, _, named_revision = query.corpus.partition("@")
    name, _, config = corpus.partition(":")
    revision = revision or named_revision or None
    with loading(query):
        try:
            dataset = _download(name, config, revision, query)
        except ConnectionError as error:
            if (dataset := _cached(name, config, revision, query)) is None:
                raise UserError(
                    f"Cannot reach the Hub ({one_line(error)[:200]}), and the cache has no "
                    f"{split_names(query.split)[0]} split of {query.corpus} for these languages: "
                    "connect, and unset HF_HUB_OFFLINE."
                ) from error
    return dataset_pairs(dataset, query)


def _download(name: str, config: str, revision: str | None, query: CorpusQuery) -> datasets.Dataset:
    """Only the wanted split: a test set may lie beside gigabytes of training data."""
    module = _look_up(name, revision)
    configs = [option.name for option in module.builder_configs_parameters.builder_configs]
    load = {"path": name, "name": config or choose_config(configs, query), "revision": module.hash}
    files = datasets.load_dataset_builder(**load).config.data_files
    split = choose_split(files, query)
    # The checks compare with the dataset's card, and would miss the other splits.
    load |= {"data_files": {split: list(files[split])}, "split": split, "verification_mode": "no_checks"}
    dataset = datasets.load_dataset(**load)
    if dataset.info.builder_name == "csv":  # left to itself, it reads NA as missing and 007 as 7
        text = datasets.Features({column: datasets.Value("string") for column in dataset.column_names})
        dataset = datasets.load_dataset(**load, features=text, na_filter=False)
    return dataset


def _look_up(name: str, revision: str | None) -> DatasetModule:
    try:
        # Without a connection `datasets` retries for minutes, while this fails at once.
        with contextlib.suppress(HfHubHTTPError):
            HfApi().dataset_info(name, revision=revision, timeout=TIMEOUT_SECONDS)
        # Where the Hub fails, `datasets` takes its newest copy, of any revision. Here it finds none.
        with tempfile.TemporaryDirectory() as no_cache:
            return dataset_module_factory(name, revision=revision, cache_dir=no_cache)
    except FileNotFoundDatasetsError, EmptyDatasetError, RuntimeError, ValueError:
        raise  # the Hub answered
    except Exception as error:  # network errors share no narrower base
        raise ConnectionError(error) from error


def _cached(name: str, config: str, revision: str | None, query: CorpusQuery) -> datasets.Dataset | None:
    """The newest copy of the split. `datasets` itself cannot choose among configs, or find a lone split."""
    owner, _, short_name = name.partition("/")
    root = Path(datasets.config.HF_DATASETS_CACHE) / f"{owner}___{camelcase_to_snakecase(short_name)}"
    card = try_to_load_from_cache(name, "README.md", revision=revision, repo_type="dataset")
    commit = Path(card).parent.name if isinstance(card, str) else revision or "*"
    # The folders are CONFIG/VERSION/COMMIT.
    found = sorted(root.glob(f"*/*/{commit}/dataset_info.json"), key=lambda file: -file.stat().st_mtime_ns)
    infos = {file.parent: datasets.DatasetInfo.from_directory(str(file.parent)) for file in found}
    configs = list(dict.fromkeys(info.config_name for info in infos.values()))
    config = config or choose_config(configs, query) or "default"
    if (
        config == "default"
        and len(configs) == 1
        and not (query.languages and any(language_pairs(configs[0])))
    ):
        config = configs[0]
    for folder, info in infos.items():
        for split in split_names(query.split):
            if info.config_name == config and split in info.splits:
                logger.warning(
                    f"{query.corpus}: the Hub cannot be reached, so the copy in the cache is read."
                )
                files = sorted([*folder.glob(f"*-{split}.arrow"), *folder.glob(f"*-{split}-*-of-*.arrow")])
                return datasets.concatenate_datasets(
                    [datasets.Dataset.from_file(str(file)) for file in files]
                )
    return None
