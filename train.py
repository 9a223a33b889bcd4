"""python train.py CONFIG [key=value ...]"""

import sys

from opid.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
