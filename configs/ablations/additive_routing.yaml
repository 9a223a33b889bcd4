# One of the OPID paper's ablations, in miniature.
extends: miniature/alfworld
method:
  routing: additive
