"""Each shortcut that is taken for speed gives the numbers of the long way."""

import functools
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from opid import onednn
from opid.attention import as_bias, masked_attention
from opid.batch import Batch, Pass
from opid.chat import Chat
from opid.engines.torch import TorchEngine
from opid.head import ChunkedHead
from opid.metrics import sampler_gap
from opid.scorer import Scorer, read_logits

from .helpers import metrics, train, weights
from .test_engine import converse, engine_for
from .tiny import CHAT_TEMPLATE, tiny_scorer

PIECES = [
    "\n",
    "\n",
    "\n\n",
    "\r\n",
    " ",
    "  ",
    "\t",
    "go",
    "It",
    "'s",
    "'",
    "[",
    "]",
    "**",
    ".",
    "/",
    "_",
    "12",
    "é",
    "́",
]
QWEN_WORDS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = functools.partial(pre_tokenizers.ByteLevel, add_prefix_space=False)
SPLITTERS = {
    "gpt2": BYTES(),
    "qwen": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"), BYTES(use_regex=False)]),
    "leading space": BYTES(add_prefix_space=True),
    "tokens span lines": BYTES(use_regex=False),
}


@functools.cache
def chat_for(name):
    backend, rng = Tokenizer(models.BPE()), random.Random(0)
    backend.pre_tokenizer, backend.decoder = SPLITTERS[name], decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator(("".join(rng.choices(PIECES, k=30)) for _ in range(500)), trainer)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return Chat(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE))


@pytest.mark.parametrize("name", SPLITTERS)
@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_tokenising_by_lines_gives_the_tokenizers_own_ids(name, text):
    chat = chat_for(name)
    assert (chat.encode == chat._encode_lines) == (name in ("gpt2", "qwen"))
    assert chat.encode(text).tolist() == chat.tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture
def always_onednn(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(onednn, "CAPABILITY", "AVX512")
    for name, value in {"AVAILABLE": True, "MIN_PRODUCTS": 0, "MIN_ATTENTION": 0, "MIN_PACKED": 0}.items():
        monkeypatch.setattr(onednn, name, value)


def test_the_sampler_gap_counts_exact_matches_and_not_the_samplers_own_numbers():
    batch = Batch([], None)
    batch.sampler_logp, batch.old_logp = torch.tensor([[-1, -1, -1, -1], [-1, -1.5, -1, torch.nan]])
    batch.from_sampler = torch.tensor([False, False, True, False])
    assert sampler_gap([Pass(batch, [])], 1.0) == {"sampler/mean_gap": 0.25, "sampler/max_gap": 0.5}
    batch.from_sampler[:] = True
    assert sampler_gap([Pass(batch, [])], 1.0) == {}


@pytest.mark.parametrize("frozen", [False, True])
def test_onednn_gives_torchs_products_and_gradients(always_onednn, frozen):
    inputs, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 7, 33), (19, 33), (19,)))
    trained = [inputs] if frozen else [inputs, weight, bias]
    weight.requires_grad = bias.requires_grad = not frozen
    found, expected = (function(inputs, weight, bias) for function in (onednn.linear, F.linear))
    assert type(found.grad_fn) is not type(expected.grad_fn)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(result.sin().sum(), trained) for result in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("scale", [None, 0.7])
def test_onednn_gives_torchs_attention_and_gradients(always_onednn, scale):
    states = [torch.randn(tokens, heads, 8, requires_grad=True) for tokens, heads in ((5, 6), (11, 2), (11, 2))]
    query, key, value = (part.transpose(0, 1) for part in states)
    visible = (torch.rand(5, 11) < 0.6).index_fill(1, torch.tensor(3), True)
    found = masked_attention(query, key, value, as_bias(visible, torch.float32), scale)
    expected = F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True).transpose(0, 1)
    assert onednn.attention(query.unflatten(0, (2, 3)), key, value, torch.zeros(5, 11), scale) is not None
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    gradients = [torch.autograd.grad(result.sin().sum(), states) for result in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_packed_weights_do_not_outlive_an_update(always_onednn, monkeypatch, capability):
    monkeypatch.setattr(onednn, "CAPABILITY", capability)
    scorer = tiny_scorer("qwen2", temperature=0.6)
    onednn.speed_up_linear_layers(scorer)
    engine = engine_for(scorer)
    converse(engine)
    assert engine.packed
    engine.sleep()
    scorer.model.get_output_embeddings().weight.data.neg_()
    engine.wake()
    rows, logps = zip(*converse(engine))
    sampled = torch.tensor([logp for reply in logps for logp in reply])
    torch.testing.assert_close(sampled, scorer.score(rows).logp, atol=1e-4, rtol=0)


class Distrusted(TorchEngine):
    def wake(self):
        self.exact = False


def test_an_exact_sampler_saves_the_old_policys_pass(toy, tmp_path, monkeypatch):
    scored = []
    score = Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda self, rows: scored.extend(rows) or score(self, rows))
    common, counts = [*toy, "steps=1", "optim.minibatch=4", "loss.kl_weight=0", "model.precision=fp32"], []
    for name, engine in (("short", "torch"), ("long", f"{__name__}:Distrusted")):
        train(*common, f"out={tmp_path / name}", f"engine.name={engine}")
        counts.append(len(scored) - sum(counts))
    (line,) = metrics(tmp_path / "short")
    turns = round(line["rollout/turns"] * line["rollout/episodes"])
    assert counts == [turns, 2 * turns] and 0 < line["sampler/max_gap"] < 1e-4
    torch.testing.assert_close(weights(tmp_path / "short"), weights(tmp_path / "long"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_chunked_head_gives_the_whole_heads_scores_and_gradients(frozen, dtype):
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((11, 5), (17, 5), (17,)))
    weight.requires_grad = bias.requires_grad = not frozen
    targets, ids = torch.randint(17, (11,)), torch.randint(17, (11, 3))

    def read(logits, rows):
        return read_logits(logits, targets[rows], ids[rows], 0.7, True, 0)

    both = ChunkedHead.apply(hidden, weight, bias, read, 4), tuple(read(F.linear(hidden, weight, bias), slice(None)))
    torch.testing.assert_close(*both)
    trained = [hidden] if frozen else [hidden, weight, bias]
    gradients = [torch.autograd.grad(sum(part.sin().sum() for part in scores), trained) for scores in both]
    torch.testing.assert_close(*gradients, **dict.fromkeys(("atol", "rtol"), 1e-4 if dtype == torch.float32 else 0.05))


MANY_CHUNKS = """
import resource, numpy as np, torch, transformers
from opid import heap, models
from opid.records import Row
from opid.scorer import LOGITS_PER_CHUNK, Scorer

heap.keep_freed_memory()
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2**17, **sizes))
scorer = Scorer(model, models.enable_trees(model), torch.float32, 1.0, 8192)
text = np.random.default_rng(0).integers(0, 999, (100, 1 + LOGITS_PER_CHUNK // 2**17), dtype=np.int32)
for count in (2, 100):
    scorer.score([Row(row[:1], row[1:]) for row in text[:count]])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / (4 * LOGITS_PER_CHUNK))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it is about glibc's heap")
def test_chunks_of_logits_do_not_pile_up_in_kept_memory():
    few, many = map(float, subprocess.check_output([sys.executable, "-c", MANY_CHUNKS]).split())
    assert many - few < 30  # chunks
