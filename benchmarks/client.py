"""What the client adds to a request, and how long a later turn takes in process.

    python -m benchmarks.client ROWS.jsonl [--model MODEL]

The rows should share a catalogue. The first figure is the client's time less that of a bare POST of the same body,
to a server that answers at once. For the others, both sides get each turn's whole prompt.
"""

import argparse
import http.client
import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median

from benchmarks.measuring import SMOLLM
from tooltune import Client, CutOff, MalformedReply
from tooltune.chat.conversation import Chat
from tooltune.config import DataSettings, FormatSettings, TrainingSettings
from tooltune.eval.cases import read_cases
from tooltune.inference.local_model import LocalModel
from tooltune.model import plain
from tooltune.model.scoring_model import load_for_scoring

_REPLY = json.dumps({"choices": [{"message": {"content": "Yes."}, "finish_reason": "stop"}]}).encode()


class _Instant(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        head = f"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {len(_REPLY)}\r\n\r\n"
        self.wfile.write(head.encode() + _REPLY)


def milliseconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return 1000 * (time.perf_counter() - started)


def overhead(chats: list[Chat]) -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Instant)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    client = Client(f"http://127.0.0.1:{server.server_port}", model_name="any")
    connection = http.client.HTTPConnection("127.0.0.1", server.server_port)

    def bare(body: bytes) -> None:
        connection.request("POST", "/v1/chat/completions", body)
        connection.getresponse().read()

    requests = [chat.to_openai(encode_arguments=True) for chat in chats] * 10
    ours = median(milliseconds(lambda one: client.chat(one["messages"], tools=one["tools"]), one) for one in requests)
    floor = median(milliseconds(bare, json.dumps(one).encode()) for one in requests)
    print(f"Median request: client {ours:.2f} ms, bare POST {floor:.2f} ms, added {ours - floor:.2f} ms")


def in_process(name: str, chats: list[Chat], title: str, max_tokens: int) -> None:
    model, client = LocalModel.locate(name), Client(name)
    tokenizer = model.tokenizer(FormatSettings())
    peer = load_for_scoring(model.files, model.adapter, TrainingSettings(prefix_tree=False))

    def with_client(chat: Chat) -> None:
        with suppress(CutOff, MalformedReply):
            client.chat(chat.to_openai()["messages"], tools=chat.tools, max_tokens=max_tokens)

    def with_generate(chat: Chat) -> None:
        plain.generate(peer, [tokenizer.prompt(chat)], tokenizer.stop_ids, max_tokens)

    pairs = [(milliseconds(with_generate, chat), milliseconds(with_client, chat)) for chat in chats]
    theirs, ours = (sum(side) / len(side) for side in zip(*pairs[1:], strict=True))
    print(f"{title} of a later turn: generate {theirs:.0f} ms, client {ours:.0f} ms, {theirs / ours:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--turns", type=int, default=16)
    arguments = parser.parse_args()

    cases = read_cases(DataSettings(train=arguments.rows))
    chats = [Chat(case.conversation.messages[:turn], case.conversation.tools) for case in cases for turn in case.turns]
    overhead(chats[: arguments.turns])
    for title, max_tokens in (("First token", 1), ("Whole reply", 96)):
        in_process(arguments.model, chats[: arguments.turns], title, max_tokens)


if __name__ == "__main__":
    main()
