# How `make nano` trains the bundled model.
extends: nano
out: runs/nano/warm_start
steps: 2800
model:
  name: ./runs/nano/blank
env:
  name: household
method:
  name: sft
  # Nearly clean lessons teach the game fastest. The bad habits come last.
  carelessness: [[2400, 0.15], [2450, 1]]
  also:
    - {name: alfworld, holdout: 200}
rollout:
  tasks: 4
  group: 1
optim:
  name: muon
  lr: [[0, 0], [50, 3e-3], [1000, 3e-3], [2400, 5e-4], [2800, 1e-4]]
  weight_decay: 0.05
eval:
  splits: dev
  every: 400
  limit: 90
  before: false
save:
  every: 200
  keep: 3
  episodes_every: 0
