from datasets import Dataset, concatenate_datasets
from toy_models import padded, toy_model

from vanilla_transformer.training.loop.collating import PaddedPairs, both_ways


def test_rows_from_several_chunks_are_padded_in_the_order_asked():
    rows = [{"input_ids": [5, 2], "labels": [6, 7, 2]}, {"input_ids": [8, 9, 2], "labels": [2]}]
    encoded = concatenate_datasets([Dataset.from_list([row]) for row in rows])
    batch = PaddedPairs(encoded, pad_token_id=1).__getitems__([1, 0])
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[8, 9, 2], [5, 2, 1]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[2, -100, -100], [6, 7, 2]],
    }


def test_every_second_pair_is_turned_round_and_marked():
    sources, labels = padded([[5, 2], [8, 9, 2], [4, 2]]), padded([[6, 7, 3, 2], [2], [9, 2]], -100)
    batch = both_ways({"input_ids": sources, "attention_mask": sources != 1, "labels": labels}, toy_model())
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[5, 2, 1, 1], [2, 1, 1, 1], [4, 2, 1, 1]],
        "attention_mask": [[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0]],
        "decoder_input_ids": [[0, 6, 7, 3], [2, 8, 9, 2], [0, 9, 2, 1]],
        "labels": [[6, 7, 3, 2], [8, 9, 2, -100], [9, 2, -100, -100]],
    }
