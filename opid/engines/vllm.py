"""One vLLM engine on each rank's own GPU. It sleeps while the learner works, and gets its weights through memory."""

import asyncio
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from opid import ranks
from opid.config import Config
from opid.engines import Completion, Engine, Request
from opid.errors import OpidError
from opid.records import as_tokens
from opid.scorer import Scorer
from opid.section import Section
from opid.weights import plain_weights

if TYPE_CHECKING:
    from opid.chat import Chat

PROBE = [1] * 130  # longer than any cache block


def checksum(weight: Tensor) -> int:
    """A sum of bit patterns: exact, and blind to how vLLM fuses, orders or zero-pads a block's matrices."""
    return int(weight.detach().view(torch.int16 if weight.element_size() == 2 else torch.int32).sum(dtype=torch.int64))


def block_of(name: str) -> str:
    """Such as `model.layers.0.self_attn`, which holds q, k and v whether they are fused or not."""
    return name.rsplit(".", 2 if name.count(".") > 2 else 1)[0]


def held_checksums(model: torch.nn.Module) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        sums[block_of(name)] += checksum(weight)
    # The CPU build repacks some matrices and leaves their parameters empty.
    repacked = {block_of(name) for name, weight in model.named_parameters() if not weight.numel()}
    return {block: total for block, total in sums.items() if block not in repacked}


class VLLMEngine(Engine):
    class Options(Section):
        memory_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
        """The share of the GPU that vLLM takes while it is awake."""
        max_batch: PositiveInt = 256
        """Sequences decoded at once."""
        context: PositiveInt = 8192
        """The longest sequence, unless a turn needs more. Only the `self` analyzer uses what a turn does not."""
        sleep: bool = True
        """Give the GPU's memory back during each update."""
        arguments: dict[str, Any] = {}
        """Further arguments for `vllm.LLM`, such as `enforce_eager`."""

    requires = ("vllm",)

    def __init__(self, options: Options, config: Config, policy: Scorer, chat: "Chat") -> None:
        super().__init__(options, config, policy, chat)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # weights are handed over as tensors, in this process
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        import vllm

        self.capacity = options.max_batch
        self.context = min(policy.context, max(options.context, config.prompt.max_tokens + config.rollout.max_tokens))
        arguments = {
            "model": policy.model.name_or_path,
            "load_format": "dummy",  # `wake` pushes the real weights
            "dtype": policy.dtype,
            "skip_tokenizer_init": True,
            "generation_config": "vllm",  # not the model's own top-k or top-p
            "logprobs_mode": "processed_logprobs",  # with the temperature, as the trainer computes them
            "enable_prefix_caching": True,
            "enable_sleep_mode": options.sleep and torch.cuda.is_available(),
            "max_model_len": self.context,
            "max_num_seqs": options.max_batch,
            "gpu_memory_utilization": options.memory_share,
            "distributed_executor_backend": "external_launcher" if ranks.count() > 1 else "uni",
            "disable_log_stats": True,
        }
        if hasattr(vllm.EngineArgs, "enable_extensible_kv_cache"):  # it would cap the learner's allocator too
            arguments["enable_extensible_kv_cache"] = False
        torch.cuda.empty_cache()
        self.llm = vllm.LLM(**arguments | options.arguments)
        self.version: int | None = None  # of the weights that it holds
        self.asleep = False
        self.ids = itertools.count()
        self.pending: dict[str, tuple[Request, asyncio.Future[Completion]]] = {}
        self.pump: asyncio.Task[None] | None = None

    def sleep(self) -> None:
        if self.options.sleep:
            self.llm.sleep(level=2)
            self.version, self.asleep = None, True

    def wake(self) -> None:
        torch.cuda.empty_cache()
        if self.asleep:
            self.llm.wake_up(tags=["weights"])
        sent: Counter[str] = Counter()

        def weights() -> Iterator[tuple[str, Tensor]]:
            for name, weight in plain_weights(self.policy.model):
                sent[block_of(name)] += checksum(weight := weight.to(self.policy.dtype))
                yield name, weight

        self._push(weights())
        if self.asleep:
            self.llm.wake_up(tags=["kv_cache"])
        self.asleep = False
        self._reset_cache()
        self._verify(sent)
        self.version = self.policy.version

    def _push(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})

    def _reset_cache(self) -> None:
        self.llm.reset_prefix_cache()

    def _verify(self, sent: dict[str, int]) -> None:
        """Neither a missed push nor a stale cache raises by itself, and bf16 noise can hide both."""
        import vllm

        (held,) = self.llm.apply_model(held_checksums)
        shared = [block for block in held if block in sent]
        if wrong := [block for block in shared if held[block] != sent[block]] or not shared:
            raise OpidError(f"vLLM does not hold the trainer's weights after a push ({wrong}). Try engine.name=torch.")
        # Every wake sends the same probe, so a cache from before the push would know it.
        settings = vllm.SamplingParams(max_tokens=1, detokenize=False)
        (probe,) = self.llm.generate([{"prompt_token_ids": PROBE[: self.context - 1]}], settings, use_tqdm=False)
        if probe.num_cached_tokens:
            raise OpidError("vLLM's prefix cache outlived a weight push. Try engine.name=torch.")

    async def generate(self, request: Request) -> Completion:
        import vllm

        if self.version != self.policy.version:
            raise OpidError(f"vLLM holds weight version {self.version}, but the trainer is at {self.policy.version}.")
        settings = vllm.SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            seed=request.seed,
            logprobs=0,
            stop_token_ids=list(self.chat.end_ids),
            detokenize=False,
        )
        id, result = str(next(self.ids)), asyncio.get_running_loop().create_future()
        self.llm.llm_engine.add_request(id, {"type": "token", "prompt_token_ids": request.prompt.tolist()}, settings)
        self.pending[id] = request, result
        if not self.pump or self.pump.done():
            self.pump = asyncio.create_task(self._pump())
        try:
            return await result
        finally:
            del self.pending[id]
            self.llm.llm_engine.abort_request([id])  # it is still running after a stop string or a cancellation

    async def _pump(self) -> None:
        try:
            while self.pending:
                for output in self.llm.llm_engine.step():
                    request, result = self.pending[output.request_id]
                    reply = output.outputs[0]
                    if not result.done() and (output.finished or self.ends(request, list(reply.token_ids))):
                        logp = [chances[token].logprob for token, chances in zip(reply.token_ids, reply.logprobs)]
                        result.set_result(Completion(as_tokens(reply.token_ids), logp))
                await asyncio.sleep(0)  # episodes whose replies are done take their step, and ask again
        except Exception as error:
            for _, result in self.pending.values():
                if not result.done():
                    result.set_exception(error)
