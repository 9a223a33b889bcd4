# OPID's token term with a fixed bank in place of hindsight: no analyzer at all.
extends: demo
method:
  skills: {name: bank}
