"""The model. This folder is copied into checkpoints: it stays flat and imports only its siblings."""
