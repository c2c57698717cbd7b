"""From a corpus to a trained checkpoint. Start reading at run.py; every default is in recipes.py."""
