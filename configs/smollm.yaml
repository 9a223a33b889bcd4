# Real OPID updates of a pretrained model on real games, sized for a CPU. Expect no gain from so small a policy.
# Needs `opid data alfworld`, and an analyzer at $OPENAI_BASE_URL.
steps: 2
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: alfworld
method:
  name: opid
  skills:
    name: llm
    json_schema: true
    max_tokens: 768
    concurrency: 4
rollout:
  tasks: 2
  group: 2
  max_turns: 4
  max_tokens: 48
optim:
  token_budget: 2048
eval:
  splits: valid_seen
  limit: 6
  every: 0
  before: false
