"""One adapter for each format. Each hands over its texts, and writes their translations in their places."""
