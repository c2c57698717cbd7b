"""`python -m vanilla_transformer` is the `vanilla-transformer` command."""

import sys

from vanilla_transformer.cli import main

if __name__ == "__main__":
    sys.exit(main())
