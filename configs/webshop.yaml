# OPID on WebShop's 1,000 products, sized for a CPU. Expect no gain from so small a policy.
# Needs `opid data webshop`, and an analyzer at $OPENAI_BASE_URL.
steps: 2
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: webshop
method:
  name: opid
  skills:
    name: llm
    json_schema: true
    max_tokens: 768
    max_episode_chars: 4000
    concurrency: 4
prompt:
  reply: tagged
rollout:
  tasks: 2
  group: 2
  max_turns: 4
  max_tokens: 48
optim:
  token_budget: 2048
eval:
  limit: 6
  every: 0
  before: false
  validation_split: dev
