"""One reader for each kind of corpus. `data/corpus.py` picks among them."""
