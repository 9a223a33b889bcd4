"""python evaluate.py CONFIG|RUN [key=value ...]"""

import sys

from opid.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
