# OPID on Search-QA with BM25, small enough for a CPU. Run `opid data search` first, and set OPENAI_BASE_URL.
steps: 10
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: search
  holdout: 32
method:
  name: opid
  skills:
    name: llm
    json_schema: true
    max_tokens: 1024
    max_episode_chars: 4000
prompt:
  reply: tagged
rollout:
  tasks: 4
  group: 4
  max_tokens: 48
advantage:
  invalid_penalty: 0.01
optim:
  token_budget: 2048
eval:
  limit: 32
  validation_split: dev
