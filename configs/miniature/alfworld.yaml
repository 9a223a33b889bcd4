# OPID on the real ALFWorld games, with the bundled model. Needs `opid data alfworld`.
extends: demo
steps: 150
env:
  name: alfworld
eval:
  every: 25
  validation_split: valid_seen
