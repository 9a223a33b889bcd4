"""Analyzers that ask a language model for hindsight: one behind an endpoint, or the policy itself."""

import json
import time
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from opid.client import ChatClient, EndpointOptions, NoReply, enforcing, object_schema, text_schema
from opid.config import Config
from opid.credit import discounted_returns
from opid.iteration import Iteration
from opid.prompts import Template
from opid.records import Analysis, Episode
from opid.skills.analysis import Echo, parse_analysis
from opid.skills.source import HindsightOptions, SkillSource
from opid.suite import Suite

SHAPE = json.dumps(
    {
        "episode_summary": "<summary>",
        "episode_skill": "<skill>",
        "step_skills": {"0": "<order for turn 0>", "2": "<order for turn 2>"},
    }
)
RETRY = """{request}

Your last answer could not be used: {error}. It ended:
{tail}

Answer again, in this shape:
{shape}"""


class AnalyzerOptions(HindsightOptions):
    temperature: NonNegativeFloat = 0.4
    """Of the analyzer's sampling."""
    max_tokens: PositiveInt = 4096
    """The longest analysis."""
    max_episode_chars: PositiveInt = 100_000
    """A longer episode keeps every turn, but its longest observations and responses lose their middles."""
    template: str = "analyzer"
    """A Jinja file that words the request."""


def shorten(texts: list[str], budget: int) -> list[str]:
    """Cut the middles out of the longest texts until all of them together fit the budget."""
    cap = budget
    for done, length in enumerate(sorted(map(len, texts))):
        cap = budget // (len(texts) - done)
        if length > cap:
            break
        budget -= length
    keep = max(1, (cap - 5) // 2)
    return [text if len(text) <= cap else f"{text[:keep]} ... {text[-keep:]}" for text in texts]


class ModelAnalyzer(SkillSource):
    calls_a_model = True

    def __init__(self, options: AnalyzerOptions, config: Config, suite: Suite) -> None:
        super().__init__(options, config, suite)
        self.template = Template(options.template)

    def request(self, episode: Episode, budget: int) -> str:
        texts = [text for turn in episode.turns for text in (turn.observation, turn.text)]
        *texts, final_observation = shorten([*texts, episode.final_observation], budget)
        returns = discounted_returns([turn.reward for turn in episode.turns], gamma=0.95)
        return self.template.render(
            task=episode.task.text,
            success=episode.success,
            turns=list(zip(texts[::2], texts[1::2], returns)),
            final_observation=final_observation,
            max_step_skills=min(self.options.max_step_skills, len(episode.turns)),
            shape=SHAPE,
        )

    async def ask(self, it: Iteration, prompt: str, episode: Episode) -> str:
        raise NotImplementedError

    def fitted_request(self, it: Iteration, episode: Episode) -> str:
        return self.request(episode, self.options.max_episode_chars)

    async def analyze(self, it: Iteration, episode: Episode) -> Analysis | None:
        prompt = request = self.fitted_request(it, episode)
        for _ in range(2):
            try:
                reply = await self.ask(it, prompt, episode)
                return parse_analysis(reply, len(episode.turns), self.options.max_step_skills)
            except NoReply as error:
                self.last_failure = str(error)
                break
            except ValueError as error:
                it.count("analyzer/unparsed")
                self.last_failure = f"{error}, in the reply {reply[:200]!r}"
                if isinstance(error, Echo):  # shown the sample once more, a small model copies it once more
                    prompt = f"{request}\n"  # a fresh draw, which the cache cannot answer
                else:
                    prompt = RETRY.format(request=request, error=error, tail=reply[-2000:], shape=SHAPE)
        return None


class EndpointAnalyzer(ModelAnalyzer):
    class Options(AnalyzerOptions, EndpointOptions):
        model: str | None = None
        """The endpoint's name for the model. It can be left out if the endpoint serves only one."""
        json_schema: bool = False
        """Have the server enforce the answer's shape. Small models need it; the paper does without."""

    def __init__(self, options: Options, config: Config, suite: Suite) -> None:
        super().__init__(options, config, suite)
        self.client = ChatClient(
            options, options.model, config.out / "analyzer", "method.skills", "method.skills.model"
        )

    def _settings(self, turn_count: int) -> dict[str, Any]:
        settings = {"temperature": self.options.temperature, "max_tokens": self.options.max_tokens}
        if not self.options.json_schema:
            return settings
        text = text_schema(400)
        steps = object_schema({str(turn): text for turn in range(turn_count)})
        return settings | enforcing("analysis", {"episode_summary": text, "episode_skill": text, "step_skills": steps})

    async def check(self) -> None:
        await self.client.check(self._settings(1))

    async def ask(self, it: Iteration, prompt: str, episode: Episode) -> str:
        settings = self._settings(len(episode.turns))
        return await self.client.ask([prompt], settings, lambda name, amount: it.count(f"analyzer/{name}", amount))

    async def close(self) -> None:
        await self.client.close()


class SelfAnalyzer(ModelAnalyzer):
    class Options(AnalyzerOptions):
        max_tokens: PositiveInt = 512
        """The longest analysis."""

    def fitted_request(self, it: Iteration, episode: Episode) -> str:
        room = it.actor.engine.context - 2 * self.options.max_tokens - 256  # a retry also quotes the first reply
        budget = self.options.max_episode_chars
        while len(it.actor.chat.encode(request := self.request(episode, budget))) > room and budget > 100:
            budget = min(budget, len(request)) * 3 // 4
        return request

    async def ask(self, it: Iteration, prompt: str, episode: Episode) -> str:
        options, chat, start = self.options, it.actor.chat, time.perf_counter()
        if len(chat.encode(prompt)) + options.max_tokens > it.actor.engine.context:
            raise NoReply("the request and method.skills.max_tokens do not fit in the policy's context")
        reply = await it.actor.complete([prompt], options.max_tokens, options.temperature, it.seed(prompt))
        it.count("analyzer/calls")
        it.count("analyzer/prompt_tokens", len(chat.encode(prompt)))
        it.count("analyzer/completion_tokens", len(chat.encode(reply)))
        it.count("analyzer/seconds", time.perf_counter() - start)
        return reply
