"""Replies from a server that speaks OpenAI's chat API."""

import json
from dataclasses import replace

import openai
from openai.types.chat import ChatCompletion

from tooltune.chat.conversation import Chat, JsonObject
from tooltune.chat.reply import CallSyntax, Reply, reply_of_calls, syntax_seen_in
from tooltune.errors import UserError, first_line

_RETRIES = 3
_TIMEOUT_SECONDS = 300


class ServerError(Exception):
    """One request that got no reply, after its retries."""


class ChatServer:
    """`syntax` is for a server that returns the model's raw text. Without it, the server's own parsing counts."""

    def __init__(self, url: str, key: str | None, model: str | None, syntax: CallSyntax | None = None) -> None:
        self.url, self._syntax, self._key = url.rstrip("/").removesuffix("/chat/completions"), syntax, key
        if self.url.count("/") == 2:
            self.url += "/v1"
        is_local = self.url.split("/")[2].rsplit(":", 1)[0] in ("127.0.0.1", "localhost", "[::1]")
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=key or "none",
            max_retries=_RETRIES,
            timeout=_TIMEOUT_SECONDS,
            http_client=openai.DefaultHttpxClient(trust_env=not is_local),  # no proxy for this machine
        )
        self.model = model or self._only_model()

    def _only_model(self) -> str:
        try:
            names = [model.id for model in self._client.models.list()]
        except openai.NotFoundError:
            return "default"
        except (openai.OpenAIError, AttributeError, TypeError) as error:
            raise UserError(f"{self.url} did not list its models: {self._cause(error)}") from None
        if len(names) != 1:
            raise UserError(f"Choose one of the models at {self.url} with --model-name: {', '.join(names[:20])}")
        return names[0]

    def reply(self, history: Chat, max_tokens: int, options: JsonObject | None = None) -> Reply:
        """Greedy, unless `options`, which are more keys of the request, say otherwise."""
        request = {key: value for key, value in history.to_openai(encode_arguments=True).items() if value}
        for message in request["messages"]:
            message.pop("weight", None)
        request |= {"model": self.model, "temperature": 0, "max_tokens": max_tokens} | (options or {})
        try:
            # `completions.create` would first walk the whole request, which takes a millisecond for each few tools.
            choice = self._client.post("/chat/completions", body=request, cast_to=ChatCompletion).choices[0]
            text = choice.message.content or ""
            calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]  # type: ignore[union-attr]
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            raise UserError(f"{self.url} refuses the requests: {self._cause(error)}") from None
        except openai.OpenAIError as error:
            raise ServerError(self._cause(error)) from None
        except AttributeError, IndexError, TypeError, json.JSONDecodeError:
            raise ServerError("the answer is not a chat completion") from None
        if choice.finish_reason not in (None, "stop", "length", "tool_calls", "function_call"):
            raise ServerError(f"the reply ended with {choice.finish_reason}")
        if self._syntax:
            reply = self._syntax.parse(text)
        elif not calls and syntax_seen_in(text):
            reply = Reply(text, "", error="the server returned a call as text")
        else:
            reply = reply_of_calls(text, calls)
        return replace(reply, is_cut_off=choice.finish_reason == "length")

    def _cause(self, error: Exception) -> str:
        """Some servers quote the key that they refuse."""
        cause = first_line(error.__cause__ or error if isinstance(error, openai.APIConnectionError) else error)
        return (cause.replace(self._key, "***") if self._key else cause)[:300]
