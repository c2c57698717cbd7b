"""From people's files to batches of token ids: readers, tokenizer, preparation and batching."""
