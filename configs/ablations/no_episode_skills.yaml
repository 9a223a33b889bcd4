# One of the OPID paper's ablations, in miniature.
extends: miniature/alfworld
method:
  episode_weight: 0
