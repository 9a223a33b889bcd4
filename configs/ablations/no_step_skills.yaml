# One of the OPID paper's ablations, in miniature.
extends: miniature/alfworld
method:
  step_weight: 0
