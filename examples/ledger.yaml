# Run it from the repository's root: paths are relative to the working directory.
steps: 2
model: HuggingFaceTB/SmolLM2-135M-Instruct
env:
  name: examples/ledger.py:Ledger
  accounts: 3
method: grpo
rollout: {tasks: 2, group: 4, max_tokens: 32}
eval: {limit: 8}
