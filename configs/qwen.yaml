# OPID at the paper's size and settings on ALFWorld, for one node of eight GPUs, in the compact layout.
# Needs `opid data alfworld`, `pip install ".[gpu]"`, and an analyzer at $OPENAI_BASE_URL.
model:
  name: Qwen/Qwen2.5-3B-Instruct
  recompute: true
env:
  name: alfworld
engine:
  name: vllm
prompt:
  max_tokens: 8192
optim:
  token_budget: 16384
