"""`python -m sdjax`, which is the `sdjax` command."""

import sys

from sdjax.api.cli import main

if __name__ == "__main__":
    sys.exit(main())
