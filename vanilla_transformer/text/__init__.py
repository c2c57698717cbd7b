"""Text as people write and save it. Nothing here imports torch."""
