from datasets import Dataset, concatenate_datasets

from vanilla_transformer.training.batches import PaddedPairs


def test_rows_from_several_chunks_are_padded_in_the_order_asked():
    rows = [{"input_ids": [5, 2], "labels": [6, 7, 2]}, {"input_ids": [8, 9, 2], "labels": [2]}]
    encoded = concatenate_datasets([Dataset.from_list([row]) for row in rows])
    batch = PaddedPairs(encoded, pad_token_id=1).__getitems__([1, 0])
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[8, 9, 2], [5, 2, 1]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[2, -100, -100], [6, 7, 2]],
    }
