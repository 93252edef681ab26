"""The chat template that renders training rows, evaluation prompts and the released model's prompts."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.resources import files
from typing import Any

import msgspec
from jinja2 import Environment, Template, TemplateError, nodes

from tooltune.chat.conversation import Call, Conversation, JsonObject, Message, Tool
from tooltune.chat.reply import CallSyntax
from tooltune.config import FormatSettings
from tooltune.errors import RowError, UserError, first_line


@dataclass(frozen=True)
class Turns:
    """A model family's turn markers."""

    user_header: str
    model_header: str
    end: str
    opens_with_bos: bool


GEMMA = Turns("<start_of_turn>user\n", "<start_of_turn>model\n", "<end_of_turn>", opens_with_bos=True)
CHATML = Turns("<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>", opens_with_bos=False)
LLAMA3 = Turns(
    "<|start_header_id|>user<|end_header_id|>\n\n",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|eot_id|>",
    opens_with_bos=True,
)


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    turns: Turns
    syntax: CallSyntax
    special_tokens: dict[str, str] = field(default_factory=dict)  # `bos_token` and its like
    rewrites_history: bool = False  # an assistant turn reads differently once later turns follow it
    is_ours: bool = False

    def render(self, messages: Sequence[JsonObject], tools: list[JsonObject], *, as_prompt: bool = False) -> str:
        if self.is_ours:
            variables = {"messages": messages, "tools": tools, "add_generation_prompt": as_prompt}
            return _compile_ours(self.source).render(variables | self.special_tokens)
        return _render(self.source, self.special_tokens, messages, tools, as_prompt)


def choose_template(
    model_name: str,
    own_source: str | None,
    vocabulary: Collection[str],
    special_tokens: dict[str, str],
    settings: FormatSettings,
) -> ChatTemplate:
    """`vocabulary` holds the tokenizer's added tokens."""
    known = [turns for turns in (GEMMA, CHATML, LLAMA3) if turns.end in vocabulary]
    if not known:
        raise UserError(f"{model_name} has none of the turn markers that tooltune knows: Gemma, ChatML and Llama 3.")
    turns = max(known, key=lambda turns: turns.end in (own_source or ""))
    # A release of ours that is tuned further takes the layout anew, with this recipe's settings.
    if own_source and settings.style == "auto" and _DITY_SIGNATURE not in own_source:
        own = _own_template(model_name, own_source, turns, special_tokens)
        if own:
            return own
    return dity_template(turns, settings, special_tokens)


_JSON = json.JSONEncoder(ensure_ascii=False)
_DITY_SIGNATURE = "{#- The DiTy layout."
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def dity_template(turns: Turns, settings: FormatSettings, special_tokens: dict[str, str]) -> ChatTemplate:
    """The settings enter as string literals, so nothing in them is ever run as Jinja."""
    constants = {
        "user_header": turns.user_header,
        "model_header": turns.model_header,
        "turn_end": turns.end,
        "default_system": settings.system,
        "call_prefix": settings.call_prefix,
        "response_prefix": settings.response_prefix,
    }
    expressions = {name: f"'{text.translate(_ESCAPES)}'" for name, text in constants.items()}
    expressions["opening"] = "bos_token" if turns.opens_with_bos else "''"
    head = "".join(f"{{%- set {name} = {expression} -%}}\n" for name, expression in expressions.items())
    body = files("tooltune.chat").joinpath("dity.jinja").read_text(encoding="utf-8")
    return ChatTemplate(head + body, turns, CallSyntax(settings.call_prefix.strip()), special_tokens, is_ours=True)


def stored_format(source: str) -> FormatSettings | None:
    """The settings in a template that `dity_template` wrote. It is parsed, not run."""
    if _DITY_SIGNATURE not in source:
        return None
    try:
        head = Environment().parse(source.partition(_DITY_SIGNATURE)[0]).find_all(nodes.Assign)
        values = {
            a.target.name: a.node.value
            for a in head
            if isinstance(a.target, nodes.Name) and isinstance(a.node, nodes.Const)
        }
        prefixes = {key: values[key] for key in ("call_prefix", "response_prefix")}
        return FormatSettings(style="dity", system=values["default_system"], **prefixes)
    except TemplateError, KeyError, ValueError:
        return None


def call_syntax(model_name: str, source: str) -> CallSyntax:
    """For a model of which only the template is at hand."""
    if stored := stored_format(source):
        return CallSyntax(stored.call_prefix.strip())
    turns = next((turns for turns in (GEMMA, CHATML, LLAMA3) if turns.end in source), None)
    own = turns and _own_template(model_name, source, turns, {"bos_token": "", "eos_token": turns.end})
    if not own:
        raise UserError(f"The chat template of {model_name} has no tools and calls in a form that tooltune knows.")
    return own.syntax


@lru_cache
def _compile_ours(source: str) -> Template:
    """As transformers would, but for the sandbox, which our own template does not need and which slows it."""
    environment = Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = _to_json
    return environment.from_string(source)


def _to_json(value: Any, indent: int | None = None) -> str:
    """The standard library indents in pure Python."""
    text = _JSON.encode(value)
    return msgspec.json.format(text, indent=indent) if indent else text


# Llama 3's default. llama.cpp, and Llama 3.2's template, would put the day of each request in the prompt.
_FIXED_DATE = '{%- set date_string = "26 Jul 2024" -%}\n'
_PROBE_CALL = Call("probe_tool", {"probe_argument": "probe_value"})
_PROBE = Conversation(
    (
        Message("user", "First question."),
        Message("assistant", calls=(_PROBE_CALL,)),
        Message("tool", "Result."),
        Message("assistant", "First answer."),
        Message("user", "Second question."),
        Message("assistant", "Second answer."),
    ),
    (Tool(_PROBE_CALL.name, "probe_description"),),
).to_openai()


def _own_template(model_name: str, source: str, turns: Turns, special_tokens: dict[str, str]) -> ChatTemplate | None:
    """The model's own template, if it renders tools and calls."""
    if "tools" not in source:  # which saves importing transformers
        return None
    if "date_string" in source and not source.startswith(_FIXED_DATE):
        source = _FIXED_DATE + source
    try:
        called, answered, whole = (
            _render(source, special_tokens, _PROBE["messages"][:count], _PROBE["tools"], False) for count in (2, 4, 6)
        )
    except RowError:
        return None
    if "probe_description" not in called or "probe_value" not in called:
        return None
    reply = called.rpartition(turns.model_header)[2].partition(turns.end)[0]
    reasoning_end = "</think>" if "</think>" in source else ""
    for syntax in (
        CallSyntax("<tool_call>", "</tool_call>", reasoning_end=reasoning_end),
        CallSyntax("", "", "parameters"),
    ):
        if syntax.parse(reply).calls == (_PROBE_CALL,):
            rewrites_history = not (whole.startswith(answered) and answered.startswith(called))
            return ChatTemplate(source, turns, syntax, special_tokens, rewrites_history)
    raise UserError(f"{model_name} writes calls in a syntax that tooltune cannot read. Set format.style=dity.")


def _render(
    source: str,
    special_tokens: dict[str, str],
    messages: Sequence[JsonObject],
    tools: list[JsonObject],
    as_prompt: bool,
) -> str:
    # The renderer behind `apply_chat_template`, which does not import torch as the tokenizer classes do.
    from transformers.utils.chat_template_utils import render_jinja_template

    variables: JsonObject = {"tools": tools or None, "add_generation_prompt": as_prompt, **special_tokens}
    try:
        return render_jinja_template([list(messages)], chat_template=source, **variables)[0][0]
    except (TemplateError, TypeError) as error:
        raise RowError("template refuses the row", first_line(error)) from None
