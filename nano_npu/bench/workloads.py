"""The requests of a throughput benchmark, and loading data files from a path or a URL.

One seed gives the same requests offline and over HTTP.
"""

import argparse
import hashlib
import json
import os
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx
from tqdm.auto import tqdm

from nano_npu.bench.report import one_line
from nano_npu.cli.flags import check_at_least
from nano_npu.text.tokenizer import Tokenizer

Lengths = tuple[int, int]  # the lowest and the highest

_DEFAULTS: dict[str, dict[str, Any]] = {
    "random": {"num_prompts": 16, "input_len": (128, 128), "output_len": (64, 64), "temperature": 0.0},
    "nano-vllm": {
        "num_prompts": 256,
        "input_len": (100, 1024),
        "output_len": (100, 1024),
        "temperature": 0.6,
    },
    "copy": {"num_prompts": 1, "input_len": (300, 300), "output_len": (256, 256), "temperature": 0.0},
    "sharegpt": {"num_prompts": 32, "temperature": 0.0},
}
_HIGHEST_RANDOM_ID = 10_000
_WARM_UP_OUTPUT_LEN = 8
_MAX_TOTAL_LEN = 4096
_SHAREGPT_RECORD = '{"conversations": [{"value": "the prompt"}, {"value": "the reply"}, ...]}'
_ASKING = ("human", "user")
_NOT_ASKING = ("system", "developer", "gpt", "chatgpt", "assistant")
_WORDS = (
    ("Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena"),
    ("ordered", "returned", "shipped", "counted", "sold", "packed", "bought", "weighed"),
    ("two", "three", "five", "eight", "twelve", "twenty", "forty", "ninety"),
    ("crates of", "bags of", "boxes of", "barrels of", "baskets of", "jars of"),
    ("apples", "rice", "nails", "tea", "olives", "salt", "candles", "wool", "lemons", "paper"),
    ("in Lisbon", "at the harbour", "in Osaka", "near the station", "in Cairo", "at the market"),
    ("on Monday.", "last spring.", "before noon.", "on Friday.", "after the storm.", "in March."),
)

T = TypeVar("T")


_RECORD_START = re.compile(r"[^\s,\ufeff]")  # files joined with `cat` keep their byte order marks


class Task(NamedTuple):
    """One request of a workload: a text or its token ids, and how many tokens to generate."""

    prompt: str | list[int]
    output_len: int


def prompt_len(prompt: str | list[int], tokenizer: Tokenizer) -> int:
    if isinstance(prompt, str):
        return len(tokenizer.encode(prompt))
    return len(prompt)


def _lengths(text: str) -> Lengths:
    """An argparse type: a length, or a range of lengths."""
    if match := re.fullmatch(r"(\d+)(?:-(\d+))?", text):
        low = int(match[1])
        high = int(match[2] or low)
        if 1 <= low <= high:
            return low, high
    raise argparse.ArgumentTypeError(f"{text} is neither a length like 128 nor a range like 100-1024")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add("--workload", choices=_DEFAULTS, help="sets the defaults of the flags below (default: random)")
    add("--sharegpt", "--dataset-path", metavar="FILE", help="prompts in ShareGPT's format: a path or a URL")
    add("--num-prompts", type=int, metavar="N")
    add("--input-len", "--random-input-len", type=_lengths, metavar="N[-M]", help="tokens: fixed, or a range")
    add(
        "--output-len",
        "--random-output-len",
        type=_lengths,
        metavar="N[-M]",
        help="like --input-len; EOS is ignored",
    )
    add("--temperature", type=float, metavar="X")
    add("--max-total-len", type=int, metavar="N", help="skip longer ShareGPT exchanges (default: 4096)")


def settle(args: argparse.Namespace) -> None:
    """Fill in the workload's defaults, and reject bad values before a model is loaded."""
    if args.workload is None:
        args.workload = "sharegpt" if args.sharegpt else "random"
    if (args.workload == "sharegpt") != bool(args.sharegpt):
        raise ValueError("--sharegpt FILE and --workload sharegpt go together; give the file, or drop it")
    if args.sharegpt and args.input_len:
        raise ValueError("ShareGPT prompts have their own lengths; drop --input-len")
    for name, value in _DEFAULTS[args.workload].items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    check_at_least(args, num_prompts=1, temperature=0, seed=0)


def make(args: argparse.Namespace, tokenizer: Tokenizer, vocab_size: int) -> list[Task]:
    rng = random.Random(args.seed)
    if args.workload == "sharegpt":
        return _sharegpt(args, tokenizer, rng)

    plain_ids = _plain_ids(tokenizer, vocab_size)
    prompts = []
    for _ in range(args.num_prompts):
        length = rng.randint(*args.input_len)
        if args.workload == "copy":
            prompts.append(_copy_prompt(length, tokenizer, rng))
        else:
            prompts.append(_random_prompt(length, plain_ids, rng))
    # With all prompts drawn before any output length, seed 0 gives nano-vllm's requests.
    return [Task(prompt, rng.randint(*args.output_len)) for prompt in prompts]


def warm_up(tasks: list[Task], count: int, tokenizer: Tokenizer, vocab_size: int) -> list[Task]:
    """Return short requests with new prompts, so that no timed request gets a prefix cache hit from them."""
    rng = random.Random("warm-up")
    plain_ids = _plain_ids(tokenizer, vocab_size)
    length = prompt_len(tasks[0].prompt, tokenizer)
    output_len = min(tasks[0].output_len, _WARM_UP_OUTPUT_LEN)
    return [Task(_random_prompt(length, plain_ids, rng), output_len) for _ in range(count)]


def _plain_ids(tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    """Return the non-special ids. A special token may be an image placeholder, which needs an image."""
    return [token for token in range(vocab_size) if token not in tokenizer.special_ids]


def _random_prompt(length: int, ids: list[int], rng: random.Random) -> list[int]:
    return [ids[rng.randint(0, _HIGHEST_RANDOM_ID) % len(ids)] for _ in range(length)]


def _copy_prompt(length: int, tokenizer: Tokenizer, rng: random.Random) -> list[int]:
    """Return invented sentences and the start of their copy. Words repeat, so some draft tokens are wrong."""
    sentences = [" ".join(map(rng.choice, _WORDS)) for _ in range(length // len(_WORDS) + 1)]
    opening = tokenizer.encode("Copy the text word for word.\n\nText:\n")
    closing = tokenizer.encode(f"\n\nCopy:\n{sentences[0]}", add_special_tokens=False)
    frame_len = len(opening) + len(closing)
    if length <= frame_len:
        raise ValueError(f"the copy task needs an --input-len above {frame_len}, not {length}")
    passage = tokenizer.encode(" ".join(sentences), add_special_tokens=False)
    return opening + passage[: length - frame_len] + closing


def _first_turns(record: Any) -> list[str]:
    """Return the first user turn and its reply. A conversation may start with instructions or a reply."""
    turns = record["conversations" if "conversations" in record else "conversation"]
    speakers = [str(turn.get("from")).strip().lower() for turn in turns]
    starts = [index for index, speaker in enumerate(speakers) if speaker in _ASKING]
    if not starts:  # the speakers have other names, or none
        starts = [index for index, speaker in enumerate(speakers) if speaker not in _NOT_ASKING]
    texts = [turn["value"] for turn in turns[min(starts, default=len(turns)) :][:2]]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("a turn is not text")
    return texts


def _sharegpt(args: argparse.Namespace, tokenizer: Tokenizer, rng: random.Random) -> list[Task]:
    """Make ShareGPT tasks. The user's first turn is the prompt, and its reply gives the output length."""
    conversations = load_records(args.sharegpt, _first_turns, _SHAREGPT_RECORD)
    exchanges = [turns for turns in conversations if len(turns) == 2]
    rng.shuffle(exchanges)

    limit = args.max_total_len or _MAX_TOTAL_LEN
    tasks = []
    for prompt, reply in exchanges:
        if not prompt.strip() or not reply.strip():
            continue
        if args.output_len:
            output_len = rng.randint(*args.output_len)
        else:
            output_len = len(tokenizer.encode(reply, add_special_tokens=False))
        if prompt_len(prompt, tokenizer) + output_len <= limit:
            tasks.append(Task(prompt, output_len))
        if len(tasks) == args.num_prompts:
            return tasks
    raise ValueError(
        f"{args.sharegpt} has only {len(tasks)} exchanges of at most {limit} tokens; "
        f"lower --num-prompts from {args.num_prompts}, or raise --max-total-len"
    )


# Data files


def load_records(source: str, parse: Callable[[Any], T], expected: str) -> list[T]:
    """`parse` each record of a JSON list or of JSON Lines. `expected` describes one, for the error."""
    if not source.startswith(("http://", "https://")):
        return _read_records(Path(source).expanduser(), source, parse, expected)

    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cached = Path(home, "nano-npu", f"data-{hashlib.sha256(source.encode()).hexdigest()[:16]}.json")
    if cached.exists():
        return _read_records(cached, source, parse, expected)
    partial = cached.with_suffix(f".{os.getpid()}")
    try:
        _download(source, partial)
        records = _read_records(partial, source, parse, expected)  # so that an error page is never cached
        partial.replace(cached)
    finally:
        if partial.exists():
            partial.unlink()
    return records


def _read_records(path: Path, source: str, parse: Callable[[Any], T], expected: str) -> list[T]:
    """Decode the records one at a time, so that an error can name the line."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise ValueError(f"cannot read {source} ({error.strerror}); give a JSON or JSON Lines file") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{source}, line {line}: not UTF-8 text; save the file as UTF-8") from None

    position = 0
    end = len(text)
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):  # a list: read what is inside it
        position = text.index("[") + 1
        end = text.rindex("]")

    records = []
    while start := _RECORD_START.search(text, position, end):
        try:
            value, position = json.JSONDecoder().raw_decode(text, start.start())
            records.append(parse(value))
            continue
        except json.JSONDecodeError as error:
            problem = f"not valid JSON ({error}); correct the file"
        except (KeyError, TypeError, AttributeError, ValueError):
            problem = f"expected {expected}, not {value!r:.100}"
        line = text.count("\n", 0, start.start()) + 1
        raise ValueError(f"{source}, line {line}: {problem}")
    if not records:
        raise ValueError(f"{source} holds no records; each is {expected}")
    return records


def _download(url: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with httpx.stream("GET", url, follow_redirects=True, timeout=30) as response, path.open("wb") as file:
            response.raise_for_status()
            for block in tqdm(response.iter_bytes(2**20), "Downloading", unit="MiB"):
                file.write(block)
    except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
        reason = one_line(error)
        raise ValueError(f"cannot download {url} ({reason}); fetch it elsewhere and give its path") from None
