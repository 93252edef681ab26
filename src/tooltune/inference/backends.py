"""Where a client's replies come from: a model in this process, a GGUF in llama-server, or a URL."""

import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import msgspec

from tooltune.chat.conversation import Chat, JsonObject, Tool
from tooltune.chat.reply import CallSyntax, Reply, without_thinking
from tooltune.chat.schemas import closed
from tooltune.errors import PromptTooLong, RowError, UserError

# The control tokens of ChatML, Llama 3, Qwen and Gemma. A server's own vocabulary is not known.
MARKERS = re.compile(r"<(?:\|[^\s|<>]+\||(?:start|end)_of_(?:turn|image)|bos|eos|pad|/?tool_call|/?tool_response)>")
_PAST_CONTEXT = re.compile(r"context (size|length|window)|maximum (model )?length", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    chat: Chat
    max_tokens: int
    temperature: float
    seed: int | None
    forces_call: bool = False
    only_tool: str | None = None
    value_schema: JsonObject | None = None

    @property
    def allowed_tools(self) -> list[Tool]:
        return [tool for tool in self.chat.tools if self.only_tool in (None, tool.name)]


class Backend(Protocol):
    def reply(self, request: Request) -> Reply: ...


def open_backend(model: str, api_key: str | None, model_name: str | None, stack: ExitStack) -> Backend:
    """`stack` ends whatever is started."""
    if model.lower().startswith(("http://", "https://")):
        return _Served(model, api_key, model_name)
    if not model.lower().endswith(".gguf"):
        return _InProcess(model)
    from tooltune.inference import llama_cpp

    if not Path(model).expanduser().is_file():
        raise UserError(f"There is no file {model}.")
    return _Served(stack.enter_context(llama_cpp.server(Path(model).expanduser())), None, "default")


class _Served:
    def __init__(self, url: str, api_key: str | None, model_name: str | None) -> None:
        from tooltune.inference.openai_api import ChatServer

        self._server = ChatServer(url, api_key, model_name)

    def reply(self, request: Request) -> Reply:
        from tooltune.inference.openai_api import ServerError

        if found := MARKERS.search(msgspec.json.encode(request.chat.to_openai()).decode()):
            raise UserError(
                f"The conversation holds {found[0]}, which a server would read as a control token, not as text."
            )
        options: JsonObject = {"temperature": request.temperature} | (
            {} if request.seed is None else {"seed": request.seed}
        )
        # Not `tool_choice`: under it llama-server lets a model talk without end before the call, Ollama ignores it, and
        # vLLM's `hf` parser refuses it. All three enforce a response format.
        if schema := _call_schema(request.allowed_tools) if request.forces_call else request.value_schema:
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        try:
            reply = self._server.reply(request.chat, request.max_tokens, options)
        except ServerError as error:
            if _PAST_CONTEXT.search(str(error)):
                raise PromptTooLong(f"The prompt does not fit the model's context: {error}") from None
            raise UserError(f"{self._server.url} gave no reply: {error}") from None
        if request.forces_call and not reply.calls:
            return replace(CallSyntax("").parse(without_thinking(reply.raw)), is_cut_off=reply.is_cut_off)
        return reply


def _call_schema(tools: Sequence[Tool]) -> JsonObject:
    choices, definitions = [], JsonObject()
    for tool in tools:
        arguments = closed({"type": "object", "properties": {}} | tool.parameters)
        definitions |= arguments.pop("$defs", {})
        parts = {"name": {"type": "string", "enum": [tool.name]}, "arguments": arguments}
        choices.append({"type": "object", "properties": parts, "required": list(parts), "additionalProperties": False})
    return (choices[0] if len(choices) == 1 else {"anyOf": choices}) | ({"$defs": definitions} if definitions else {})


class _InProcess:
    def __init__(self, name: str) -> None:
        from tooltune.config import FormatSettings
        from tooltune.inference.local_model import LocalModel

        model = LocalModel.locate(name)
        self._tokenizer, self._lock = model.tokenizer(FormatSettings()), threading.Lock()
        self._context = model.files.config.get("max_position_embeddings", 2**31)
        from tooltune.model.session import Session

        self._session = Session(model.files, model.adapter, self._tokenizer)

    def reply(self, request: Request) -> Reply:
        from tooltune.chat import drafts, grammar

        tokenizer, rules = self._tokenizer, None
        try:
            prompt = tokenizer.prompt(request.chat)
        except RowError as error:
            raise UserError(f"The model's template refuses this conversation: {error.detail}") from None
        if len(prompt) >= self._context:
            raise PromptTooLong(f"The prompt has {len(prompt):,} tokens, and the model's context is {self._context:,}.")
        if request.forces_call:
            rules = grammar.for_calls(tokenizer, request.allowed_tools)
        elif request.value_schema:
            rules = grammar.for_value(tokenizer, request.value_schema)
        limit = min(request.max_tokens, self._context - len(prompt))
        outlines = drafts.call_outlines(tokenizer, request.allowed_tools)
        with self._lock:
            tokens = self._session.generate(prompt, limit, rules, request.temperature, request.seed, outlines)
        return tokenizer.read_reply(tokens)
