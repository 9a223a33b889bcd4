"""Makes the untrained `nano` that `make nano` warm-starts: python -m opid.nano.blank CONFIG"""

import random
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from opid.config import Config
from opid.config_file import load_config
from opid.suite import open_suite

CONTROL = ["<unk>", "<start>", "<agent>", "<end>"]
EXTRA_WORDS = "task skill skills now that have not searched yet 1 2 3 4 5 6 7 8 9"  # of the template and step skills
# Words that tell a player nothing. Dropping them halves an episode. No command contains one.
FILLER = (
    r"(?<=\d\. )(on )?the \w+ \d+"  # a receptacle named again in the next sentence
    r"|\b(you|a|an|the|and|it|is|are|on|in|at|of|some|up|using|middle|looking|quickly|around)\b|[^\w\s]"
)
CHAT_TEMPLATE = (
    "<start>{% for message in messages %}{{ message.content }}"
    "{{ '<end>' if message.role == 'assistant' else '<agent>' }}{% endfor %}"
)


def demonstrated_text(config: Config) -> Iterator[str]:
    """All that is said in one demonstration of every training task."""
    for suite in map(open_suite, [config.env, *config.method.resolve("method")[1].also]):
        for task in suite.tasks(config.rollout.split):
            env: Any = suite.open(task)
            step, player = env.reset(), suite.demonstrator(task, env, random.Random(task.id), 1.0)
            yield from (task.text, player.skills.bank)
            for _ in range(suite.max_turns):
                observation, commands = suite.show(step)
                move = player.act(observation, commands)
                yield from (observation, *commands, *(view.episode for view in move.lessons))
                if (step := env.step(move.action)).done:
                    break
        yield env.step("").observation  # what a command that makes no sense gets


def build_tokenizer(texts: set[str]) -> PreTrainedTokenizerFast:
    normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizers.Replace(Regex(FILLER), " ")])
    # A place is one token, and going there is another, so that "have I been there?" means "did I say this token?".
    places = "|".join(sorted({name for text in texts for name in re.findall(r"^go to (\w+) \d", text)}))
    splitter = pre_tokenizers.Split(Regex(rf"(?:go to )?(?:{places}) \d+|\w+"), "removed", invert=True)
    words = {word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))}
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(CONTROL + sorted(words))}, "<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    backend.add_special_tokens(CONTROL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<start>", eos_token="<end>", chat_template=CHAT_TEMPLATE
    )


def build_model(tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=128,
            intermediate_size=320,
            num_hidden_layers=4,
            num_attention_heads=4,  # a head size of 32 is the least that vLLM takes
            num_key_value_heads=4,
            max_position_embeddings=4096,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},  # leaves more of a head to match by content
            tie_word_embeddings=True,
            initializer_range=0.04,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
        )
    )
    # Heads that start out finding a like token and copying it learn to compare a task with an observation far sooner.
    for layer in model.model.layers:
        attention: Any = layer.self_attn
        attention.k_proj.weight.data.lerp_(attention.q_proj.weight.data, 0.8).mul_(2)
        attention.q_proj.weight.data.mul_(2)
        attention.o_proj.weight.data.lerp_(attention.v_proj.weight.data.T, 0.8)
    return model


if __name__ == "__main__":
    config = load_config(sys.argv[1], sys.argv[2:])
    tokenizer = build_tokenizer({EXTRA_WORDS, *demonstrated_text(config)})
    tokenizer.save_pretrained(config.model.name)
    build_model(tokenizer).save_pretrained(config.model.name)
