# OPID's token term on top of GiGPO's step advantage.
extends: demo
method:
  base: {name: gigpo}
