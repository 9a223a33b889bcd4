# How `make nano` trains the bundled model.
extends: nano
out: runs/nano/warm_start
steps: 4400
model:
  name: ./runs/nano/blank
env:
  name: household
method:
  name: sft
  # Nearly clean lessons teach the game fastest. The bad habits come last.
  carelessness: [[4000, 0.15], [4050, 1.75]]
  also:
    - {name: alfworld, holdout: 200}
rollout:
  tasks: 4
  group: 1
optim:
  name: muon
  lr: [[0, 0], [50, 5e-3], [1000, 5e-3], [4000, 4e-4], [4400, 1e-4]]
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
