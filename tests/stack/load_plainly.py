"""Fails unless a model folder says the same in plain vLLM as in plain transformers: load_plainly.py FOLDER"""

import sys

import torch
import vllm
from transformers import AutoModelForCausalLM

folder, prompt = sys.argv[1], [5, 6, 7]
expected = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([prompt]), max_new_tokens=8)
small = {"enforce_eager": True, "block_size": 32, "max_model_len": 64, "gpu_memory_utilization": 0.2}
llm = vllm.LLM(folder, dtype="float32", **small)
(got,) = llm.generate([{"prompt_token_ids": prompt}], vllm.SamplingParams(temperature=0, max_tokens=8))
assert list(got.outputs[0].token_ids) == expected[0, 3:].tolist()
