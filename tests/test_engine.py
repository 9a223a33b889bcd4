import asyncio
import random

import pytest
import torch

from opid.chat import Chat
from opid.engines import Request
from opid.engines.torch import TorchEngine
from opid.records import Row, as_tokens

from .tiny import tiny_scorer, tiny_tokenizer


def engine_for(scorer, **options):
    return TorchEngine(TorchEngine.Options(**options), None, scorer, Chat(tiny_tokenizer()))


def converse(engine, temperature=0.6, talks=7):
    """Conversations of uneven length that start alike, sometimes forget their past, and sometimes pause."""

    async def talk(seed):
        rng, prompt, turns = random.Random(seed), list(range(40)), []
        for turn in range(rng.randint(1, 5)):
            prompt = prompt[: rng.choice([999, 999, 30])] + [rng.randrange(256) for _ in range(rng.randint(0, 50))]
            reply = await engine.generate(Request(as_tokens(prompt), rng.randint(1, 9), temperature, seed * 10 + turn))
            turns.append((Row(as_tokens(prompt), reply.tokens), reply.logp))
            prompt += reply.tokens.tolist()
            for _ in range(rng.choice([0, 0, 3])):
                await asyncio.sleep(0)
        return turns

    async def all_of_them():
        return [turn for turns in await asyncio.gather(*map(talk, range(talks))) for turn in turns]

    return asyncio.run(all_of_them())


@pytest.mark.parametrize("changes", [{}, {"family": "qwen3"}, {"family": "mistral", "sliding_window": 16}], ids=str)
@pytest.mark.parametrize("options", [{}, {"max_batch": 3, "prefill_tokens": 1}], ids=str)
def test_sampler_and_trainer_agree(changes, options):
    scorer = tiny_scorer(temperature=0.6, **changes)
    rows, logps = zip(*converse(engine_for(scorer, **options)))
    sampled = torch.tensor([logp for reply in logps for logp in reply])
    torch.testing.assert_close(sampled, scorer.score(rows).logp, atol=1e-4, rtol=0)


def test_samples_do_not_depend_on_the_batch():
    scorer = tiny_scorer()
    together, alone = (converse(engine_for(scorer, max_batch=size)) for size in (64, 1))
    assert [row.response.tolist() for row, _ in together] == [row.response.tolist() for row, _ in alone]


def test_samples_follow_the_distribution():
    scorer, prompt = tiny_scorer(), as_tokens([1, 2, 3])
    engine = engine_for(scorer)

    async def draw(temperature, count):
        replies = await asyncio.gather(*(engine.generate(Request(prompt, 1, temperature, s)) for s in range(count)))
        return torch.tensor([int(reply.tokens[0]) for reply in replies])

    top = scorer.score([Row(prompt, as_tokens([0]))], top_k=5)
    shares = asyncio.run(draw(1.0, 3000)).bincount(minlength=260)[top.ids[0]] / 3000
    torch.testing.assert_close(shares, top.ids_logp[0].exp(), atol=0.015, rtol=0)
    assert asyncio.run(draw(0.0, 3)).tolist() == [int(top.ids[0, 0])] * 3


def test_a_shared_or_earlier_prefix_is_computed_once():
    scorer, computed = tiny_scorer(), []
    scorer.model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    engine = engine_for(scorer)

    async def two_turns(seed):
        first = await engine.generate(Request(as_tokens(range(200)), 1, 1.0, seed))
        await engine.generate(Request(as_tokens([*range(200), *first.tokens, seed, 5]), 1, 1.0, seed))

    async def group():
        await asyncio.gather(*map(two_turns, range(8)))

    asyncio.run(group())
    assert sum(computed) <= 200 + 8 * 4


def test_nothing_cached_survives_a_weight_update():
    scorer = tiny_scorer(temperature=0.6)
    engine = engine_for(scorer)
    converse(engine)
    engine.sleep()
    with torch.no_grad():
        scorer.model.get_input_embeddings().weight.neg_()
    engine.wake()
    rows, logps = zip(*converse(engine))
    sampled = torch.tensor([logp for reply in logps for logp in reply])
    torch.testing.assert_close(sampled, scorer.score(rows).logp, atol=1e-4, rtol=0)


def test_a_stop_string_ends_the_reply_and_stays_in_it():
    engine = engine_for(tiny_scorer())
    full = asyncio.run(engine.generate(Request(as_tokens([1, 2]), 60, 1.0, 0))).tokens.tolist()
    end = next(n for n in range(5, 60) if engine.chat.decode(full[n - 2 : n]).isascii())
    stop = engine.chat.decode(full[end - 2 : end])
    assert asyncio.run(engine.generate(Request(as_tokens([1, 2]), 60, 1.0, 0, [stop]))).tokens.tolist() == full[:end]


def test_an_error_in_the_model_reaches_the_caller():
    with pytest.raises(IndexError):
        asyncio.run(engine_for(tiny_scorer()).generate(Request(as_tokens([9999]), 1, 1.0, 0)))
