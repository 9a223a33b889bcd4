"""Asks a model for memos and skills, and accepts only whole ones."""

import contextlib
import functools
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ruamel.yaml import YAML

from opid.client import ChatClient, NoReply, enforcing, text_schema
from opid.config import Config
from opid.errors import OpidError
from opid.prompts import Template
from opid.reading import read_yaml
from opid.skills.analysis import without_reasoning
from opid.skills.bank import split_front_matter
from opid.spark.options import WriterOptions
from opid.spark.text import MEMO_SECTIONS, STRATEGY, section

SKILL_SECTIONS = ("Workflow", "Reference Implementation", "Common Pitfalls")
TRIES = 3
Call = dict[str, Any]  # a request, and its reply or the problem with it


def unwrapped(reply: str, first_heading: str) -> str:
    """Without the model's reasoning, and without a code fence around the whole."""
    text = without_reasoning(reply.replace("\r\n", "\n"), f"# {first_heading}").strip()
    found = re.fullmatch(r"(?s)(`{3,})(?:markdown|md)?[ \t]*\n(.*)\n\1", text)
    return found[2].strip() if found else text


def parse_memo(reply: str, failures: int) -> str:
    """Raises ValueError, in words meant for the model."""
    text = unwrapped(reply, MEMO_SECTIONS[0])
    headings = list(re.finditer(r"(?m)^### (.*?)[ \t]*$", text))
    if sorted(heading[1] for heading in headings) != sorted(MEMO_SECTIONS):
        raise ValueError(f"it must have these `### ` headings once each, and no others: {', '.join(MEMO_SECTIONS)}")
    if not section(text, STRATEGY):
        raise ValueError(f"{STRATEGY} is empty")
    return f"## Exploration Memo ({failures} failed attempts)\n\n{text[headings[0].start() :]}"


def parse_skill(reply: str, name: str, description: str, sections: Sequence[str] = SKILL_SECTIONS[1:]) -> str:
    """A `SKILL.md` with a valid name and description: the model's own, or else the ones given."""
    head, body = split_front_matter(unwrapped(reply, SKILL_SECTIONS[0]))
    fence = ""
    for mark, rest in re.findall(r"(?m)^[ \t]*(`{3,}|~{3,})([^`\n]*)$", body):
        fence = mark if not fence else "" if mark.startswith(fence) and not rest.strip() else fence
    if fence:
        raise ValueError("a code block is never closed")
    for title in sections:
        if not re.search(rf"(?im)^#+ .*{title}.*\n\s*\S", body):
            raise ValueError(f"the section `## {title}` is missing or empty")
    fields: dict[str, str] = {}
    with contextlib.suppress(OpidError, AttributeError, ValueError):  # front matter that does not parse is replaced
        fields = {key: value for key, value in read_yaml(head, "").items() if isinstance(value, str) and value.strip()}
    slugs = (re.findall("[a-z0-9]+", one.lower()) for one in (fields.get("name", ""), name, "skill"))
    yaml, front = YAML(), io.StringIO()
    yaml.width = 4096
    description = " ".join(fields.get("description", description).split())[:1024]
    yaml.dump({"name": "-".join(next(filter(None, slugs)))[:64].rstrip("-"), "description": description}, front)
    return f"---\n{front.getvalue()}---\n\n{body}\n"


class Writer:
    def __init__(self, options: WriterOptions, config: Config) -> None:
        model = options.model
        if config.engine.name == "openai" and not options.base_url:
            teacher = config.engine.resolve("engine")[1]
            options = options.model_copy(update=teacher.model_dump(include={"base_url", "api_key_env"}))
            model = model or config.model.name
        self.options, self.spent = options, Counter[str]()
        self.client = ChatClient(options, model, config.out / "writer", "method", "method.writer.model")
        self.template = functools.cache(Template)

    async def memo(self, failures: int, seed: int, **slots: object) -> tuple[str, list[Call]]:
        prompt = self.template("spark_memo").render(failures=failures, **slots)
        parse = functools.partial(parse_memo, failures=failures)
        return await self._write(prompt, parse, [f"### {one}" for one in MEMO_SECTIONS], self.options.memo_tokens, seed)

    async def skill(self, name: str, description: str, seed: int, **slots: object) -> tuple[str, list[Call]]:
        """From `blocks` of evidence, or from other `skills`, whose common part has no implementation to show."""
        kind, sections = ("skill", SKILL_SECTIONS) if "blocks" in slots else ("general", SKILL_SECTIONS[::2])
        parse = functools.partial(parse_skill, name=name, description=description, sections=sections[1:])
        prompt = self.template(f"spark_{kind}").render(**slots)
        return await self._write(prompt, parse, [f"## {one}" for one in sections], self.options.skill_tokens, seed)

    async def _write(
        self, request: str, parse: Callable[[str], str], headings: list[str], max_tokens: int, seed: int
    ) -> tuple[str, list[Call]]:
        """The text, empty if no reply could be used, and every call. An endpoint that fails raises NoReply."""
        settings: dict[str, Any] = {"temperature": self.options.temperature, "max_tokens": max_tokens}
        if limit := self.options.section_chars:
            settings |= enforcing("text", {one.lstrip("# "): text_schema(limit) for one in headings})
            request += "\n\nGive the sections as the fields of one JSON object."
        calls, prompt = list[Call](), request
        for attempt in range(TRIES):
            calls.append(call := {"prompt": prompt})
            try:
                asked = settings | {"seed": (seed + attempt) % 2**31}  # so that the cache does not repeat a bad reply
                reply = call["reply"] = await self.client.ask([prompt], asked, self._count, whole=True)
                return parse(_as_markdown(reply, headings) if limit else reply), calls
            except (NoReply, ValueError) as error:
                if isinstance(error, NoReply) and error.kind not in ("empty", "cut_off"):
                    raise
                call["problem"] = str(error)
                prompt = f"{request}\n\nYour last answer could not be used: {error}. Answer again, whole, and shorter."
        return "", calls

    def _count(self, name: str, amount: float) -> None:
        self.spent[name] += int(amount)


def _as_markdown(reply: str, headings: list[str]) -> str:
    fields = json.loads(reply, strict=False)
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    text = "\n\n".join(f"{heading}\n{fields.get(heading.lstrip('# '), '')}" for heading in headings)
    return text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair, which is not text
