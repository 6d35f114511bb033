"""`python -m train.sweep`: `capmoe sweep --text`, from a checkout."""

import sys
from collections.abc import Sequence

from capmoe import cli


def main(argv: Sequence[str] | None = None) -> int:
    return cli.main(["sweep", *(sys.argv[1:] if argv is None else argv), "--text"])


if __name__ == "__main__":
    raise SystemExit(main())
