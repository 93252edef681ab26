"""Checks and scores the Modelfile in a real Ollama."""

from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from tooltune.chat.conversation import JsonObject
from tooltune.errors import UserError
from tooltune.eval import served
from tooltune.eval.predictions import SERVER_ERROR
from tooltune.export.candidate import Candidate
from tooltune.export.verify.in_llama_cpp import Served
from tooltune.export.verify.sample import Turn
from tooltune.inference import ollama, programs
from tooltune.inference.openai_api import ChatServer


def check(candidate: Candidate, modelfile: Path, turns: Sequence[Turn], in_llama_cpp: Sequence[JsonObject]) -> Served:
    """Ollama rewrites schemas before a template sees them, so a changed prompt is counted, not refused."""
    tokenizer, limit = candidate.tokenizer, candidate.recipe.eval.max_new_tokens
    with ollama.server(modelfile) as url:
        shown = programs.request(url, "api/show", {"model": ollama.MODEL_NAME})
        if tokenizer.template.turns.end not in shown.get("parameters", ""):
            raise UserError(f"it lacks the stop token {tokenizer.template.turns.end}")
        if "tools" not in shown["capabilities"]:
            raise UserError("its template takes no tools")
        changed = sum(not rendered(url, turn.request).startswith(_without_bos(candidate, turn)) for turn in turns)
        replies = served.predict(ChatServer(url, None, ollama.MODEL_NAME), [turn.case for turn in turns], limit, 1)
        predictions = list(tqdm(replies, "Ollama", len(turns), unit=" turns", leave=False))
        version = programs.request(url, "api/version")["version"]
    answered = [turn for turn in predictions if turn["reason"] != SERVER_ERROR]
    if not answered:
        raise UserError(f"it answers no request: {predictions[0]['detail']}")
    structured = sum(bool(turn["reply"]["calls"]) for turn in answered)
    if not structured and any(turn["correct"] and turn["expected"] for turn in in_llama_cpp):
        raise UserError("it returns no structured call, though the same file does in llama-server")
    return Served(predictions, changed, structured, version)


def rendered(url: str, request: JsonObject) -> str:
    """Empty where Ollama refuses the request."""
    try:
        body = request | {"model": ollama.MODEL_NAME, "_debug_render_only": True}
        return programs.request(url, "v1/chat/completions", body)["_debug_info"]["rendered_template"]
    except UserError, KeyError:
        return ""


def _without_bos(candidate: Candidate, turn: Turn) -> str:
    return candidate.tokenizer.decode(turn.prompt[candidate.tokenizer.template.turns.opens_with_bos :])
