"""A policy behind any OpenAI-compatible endpoint, named by `model.name`. It can be evaluated, but not trained."""

from typing import Any

from opid.chat import TextChat
from opid.client import ChatClient, EndpointOptions, NoReply
from opid.config import Config
from opid.engines import Completion, Engine, Request
from opid.errors import Fault


class OpenAIEngine(Engine):
    class Options(EndpointOptions):
        pass

    local = False
    chat: TextChat

    def __init__(self, options: Options, config: Config, policy: Any, chat: TextChat) -> None:
        super().__init__(options, config, policy, chat)
        self.capacity = options.concurrency
        self.client = ChatClient(options, config.model.name, config.out / "replies", "engine", "model.name")

    async def check(self) -> None:
        await self.client.check({})

    async def generate(self, request: Request) -> Completion:
        # The seed also keeps the cache from answering two samples of one prompt alike.
        settings = {"max_tokens": request.max_tokens, "temperature": request.temperature, "seed": request.seed % 2**31}
        try:
            text = await self.client.ask(self.chat.messages(request.prompt), settings, lambda *_: None)
        except NoReply as error:
            if error.kind != "empty":
                raise Fault(f"the endpoint: {error}") from None
            text = ""
        for stop in request.stop:  # cut here, because a server would also drop the stop string itself
            text = "".join(text.partition(stop)[:2])
        return Completion(self.chat.reply(text), [])

    async def close(self) -> None:
        await self.client.close()
