# OPID on generated household games: no GPU, key or download.
extends: nano
steps: 80
env:
  name: household
method:
  name: opid
  skills:
    name: rules
  episode_weight: 0.4
  step_weight: 0.4
  schedule: [[0, 1], [60, 0]]
  gap_clip: 5
rollout:
  tasks: 8
  group: 4
eval:
  every: 20
  validation_split: dev
