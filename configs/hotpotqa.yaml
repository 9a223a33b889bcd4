# OPID on HotpotQA, small enough for a CPU. Run `opid data hotpotqa` first, and set OPENAI_BASE_URL.
extends: search
env:
  name: hotpotqa
  holdout: 10
  borrow: 50 # only if no training file is imported
