"""Runs several `opid` commands in one launch, since starting ranks is the slow part: worker.py COMMANDS.json"""

import json
import sys
from pathlib import Path

from accelerate.state import AcceleratorState

from opid import scorer
from opid.cli import main

scorer.LOGITS_PER_CHUNK = 260 * 5  # so that ranks project different numbers of chunks

for command in json.loads(Path(sys.argv[1]).read_text()):
    print("RUNNING", *command, flush=True)
    main(command)
    AcceleratorState._reset_state(reset_partial_state=True)  # it holds one DeepSpeed config per process
