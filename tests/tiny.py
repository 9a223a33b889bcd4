"""Random models small enough to train in a test."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from opid.models import enable_trees
from opid.scorer import Scorer

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 260


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """Bytes, and one merge, so that "go" can be spelt in two ways."""
    vocabulary = {char: id for id, char in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "go"])}
    backend = Tokenizer(models.BPE(vocabulary, [("g", "o")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=chat_template)


def tiny_model(family="llama", **changes):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    rest = {"vocab_size": VOCABULARY, "max_position_embeddings": 16384, "initializer_range": 0.2}
    ends = {"bos_token_id": None, "eos_token_id": 258, "pad_token_id": None}
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **shape | heads | rest | ends | changes)
    ).eval()


def tiny_scorer(family="llama", temperature=1.0, budget=4096, **changes):
    model = tiny_model(family, **changes)
    return Scorer(model, enable_trees(model), torch.float32, temperature, budget)


def save_tiny_model(folder, **changes):
    tiny_model(**changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
