"""An HTTP server over `Translator`, which speaks LibreTranslate's API."""
