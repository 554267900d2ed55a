"""Unpacks CRIU into this Python's environment, or into the folder that is given."""

import sys

from mulligan.criu.unpack import main

if __name__ == "__main__":
    sys.exit(main())
