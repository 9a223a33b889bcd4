# What every run of the bundled model shares. It reads terse transcripts and answers with bare commands.
model:
  name: nano
prompt:
  template: terse
  reply: bare
rollout:
  max_tokens: 12
loss:
  kl_weight: 0
  entropy_weight: 0
optim:
  lr: 1e-4
  minibatch: null
  token_budget: 4096
