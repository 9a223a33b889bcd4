steps: 2
env: tests.toy:Toy
method:
  name: opid
  skills: rules
  episode_weight: 0.3
  step_weight: 0.3
prompt: {reply: bare}
rollout: {tasks: 2, group: 4, max_tokens: 4}
optim: {lr: 1e-3, minibatch: 8}
eval: {every: 0, before: false, after: false}
