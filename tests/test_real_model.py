"""A pretrained model, its own chat template and a real server."""

import pytest
from transformers import AutoTokenizer

from opid.chat import Chat

from .helpers import metrics, real_suite, train
from .llama import llama_server

pytestmark = pytest.mark.realmodel


def test_framing_equals_the_real_chat_template():
    chat = Chat(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    texts = ["Task: find a mug.\n\nYou see a desk 1.", "<action>go to desk 1</action>", "You arrive at desk 1."]
    messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), texts)]
    expected = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat.prompt(list(map(chat.encode, texts))).tolist() == expected
    assert chat.end_id not in chat.encode("<|im_end|>")


@pytest.mark.realdata
def test_smollm_trains_with_an_analyzer_on_llama_cpp(tmp_path, monkeypatch):
    real_suite("alfworld")
    with llama_server() as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        train("smollm", f"out={tmp_path}", "steps=1", "rollout.max_turns=2", "eval.after=false")
    (line,) = metrics(tmp_path)
    assert line["analyzer/analyzed"] >= 0.5 and line["analyzer/completion_tokens"] > 0
    assert line["skill/share"] > 0 and line["grad_norm"] > 0 and line["sampler/max_gap"] < 1e-3
