# How `make nano` trains the bundled model.
extends: nano
out: runs/nano/warm_start
steps: 3000
model:
  name: ./runs/nano/blank
env:
  name: household
method:
  name: sft
  also:
    - {name: alfworld, holdout: 200}
rollout:
  tasks: 4
  group: 1
optim:
  name: muon
  lr: [[0, 0], [50, 3e-3], [1000, 3e-3], [3000, 1e-4]]
  weight_decay: 0.05
eval:
  splits: dev
  every: 300
  before: false
save:
  every: 100
  episodes_every: 0
