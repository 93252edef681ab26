"""What every entry point does around its work: progress on standard error, and errors without a traceback."""

import gc
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tooltune.errors import Interrupted, Unverified, UserError

log = logging.getLogger("tooltune")


@cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def _skip_needless_collections() -> None:
    """Walking all of torch's objects again and again as they are imported takes time and frees nothing.

    Young objects are collected as usual, since their cycles may hold tensors.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 100)


@contextmanager
def command(as_json: bool = False) -> Iterator[None]:
    _skip_needless_collections()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # the rows may be in a script that the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    is_first_rank = os.environ.get("RANK", "0") == "0"
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    warn_once.cache_clear()
    log.setLevel(logging.INFO if is_first_rank else logging.ERROR)
    try:
        yield
    except (UserError, OSError) as error:
        if as_json and isinstance(error, Unverified):
            print(json.dumps(error.report))
        log.error("error: %s", printable(str(error)))
        sys.exit(1)
    except Interrupted as stop:
        log.warning("\n%s", stop)
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        log.error("Interrupted. The stages that finished are kept.")
        sys.exit(130)
