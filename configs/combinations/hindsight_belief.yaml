# OPID's hindsight skills as the evidence for AgentOPSD's belief.
extends: demo
method:
  name: agentopsd
  skills: {name: rules}
