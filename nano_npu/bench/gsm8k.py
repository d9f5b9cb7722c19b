"""Few-shot accuracy on GSM8K's word problems, from an engine in this process or from a server."""

import argparse
import re
from typing import Any, NamedTuple

import nano_npu
from nano_npu.bench import client, data, offline, report
from nano_npu.cli import flags
from nano_npu.config import EngineError, check_number
from nano_npu.request import SamplingParams

TEST_SET = (
    "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/test.jsonl"
)
STOP = "Question:"  # the model goes on to invent the next problem

_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?\d+(?:,\d{3})*(?:\.\d+)?")


class Problem(NamedTuple):
    question: str
    solution: str


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        "--data-path",
        default=TEST_SET,
        metavar="FILE",
        help="a path or a URL (default: the test set)",
    )
    add("--num-questions", type=int, default=200, metavar="N", help="default: 200")
    add("--num-shots", type=int, default=5, metavar="N", help="solved problems before each (default: 5)")
    add("--max-tokens", "--max-new-tokens", type=int, default=512, metavar="N", help="default: 512")
    report.add_flags(parser)
    client.add_flags(parser, None)
    offline.add_engine_flags(parser)


def final_number(text: str) -> float | None:
    """The number after the data set's "####" or, without one, the last number."""
    working, _, conclusion = text.partition("####")
    numbers = _NUMBER.findall(conclusion)[:1] or _NUMBER.findall(working)
    return float(re.sub("[,$]", "", numbers[-1])) if numbers else None


def _problem(record: Any) -> Problem:
    problem = Problem(record["question"].strip(), str(record["answer"]).strip())
    if not problem.question or final_number(problem.solution) is None:
        raise ValueError
    return problem


def questions(source: str, num_shots: int, num_questions: int) -> tuple[list[str], list[float | None]]:
    """Prompts and their right answers. The file's first problems are the shots, and are never asked."""
    problems = data.load(source, _problem, '{"question": "text", "answer": "text that ends in a number"}')
    shots = "".join(
        f"Question: {question}\nAnswer: {solution}\n\n" for question, solution in problems[:num_shots]
    )
    asked = problems[num_shots : num_shots + num_questions]
    if not asked:
        raise ValueError(f"the shots take all {len(problems)} problems of {source}; lower --num-shots")
    return [f"{shots}Question: {one.question}\nAnswer:" for one in asked], [
        final_number(one.solution) for one in asked
    ]


def _ask_engine(prompts: list[str], args: argparse.Namespace) -> tuple[str | None, list[str], report.Figures]:
    if args.max_concurrency or args.request_rate or args.extra_body:
        raise ValueError(
            "the client's flags need a server; add --url, or limit this engine with --max-num-seqs"
        )
    args.model = args.model or offline.DEFAULT_MODEL
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens, stop=STOP)
    with nano_npu.LLM(**flags.engine_options(args)) as llm:
        outputs, figures = offline.measure(llm, prompts, [params] * len(prompts), args)
        return llm.engine.device.name, [output.text for output in outputs], figures


def _ask_server(prompts: list[str], args: argparse.Namespace) -> tuple[str | None, list[str], report.Figures]:
    server = client.Client(args)
    args.model = server.model
    if flags.engine_options(args).keys() - {"model", "seed"} or args.profile or args.timeline:
        raise ValueError(
            "the engine's flags, --profile and --timeline cannot reach a server; drop them or --url"
        )
    body = {"temperature": 0, "max_tokens": args.max_tokens, "stop": [STOP]}
    replies = server.send([body | {"prompt": prompt} for prompt in prompts], "Asking")
    if errors := [reply.error for reply in replies if reply.error]:
        raise EngineError(f"{len(errors)} of {len(replies)} requests to {server.url} failed: {errors[0]}")
    duration = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    counts = [reply.usage.get("completion_tokens") for reply in replies]
    throughput = None if None in counts else sum(count or 0 for count in counts) / duration
    figures = {"duration": duration, "output_throughput": throughput}
    return server.describe().get("device"), [reply.text for reply in replies], figures


def run(args: argparse.Namespace) -> int:
    check_number("--num-questions", args.num_questions, 1, whole=True)
    check_number("--num-shots", args.num_shots, 0, whole=True)
    check_number("--max-tokens", args.max_tokens, 1, whole=True)
    prompts, expected = questions(args.data, args.num_shots, args.num_questions)
    device, texts, measured = (_ask_server if args.url else _ask_engine)(prompts, args)
    answers = [
        {"expected": right, "given": final_number(text), "text": text}
        for right, text in zip(expected, texts, strict=True)
    ]
    figures = {
        "questions": len(answers),
        "accuracy": sum(answer["given"] == answer["expected"] for answer in answers) / len(answers),
        "invalid": sum(answer["given"] is None for answer in answers) / len(answers),
        "latency": measured["duration"],
    } | {name: measured[name] for name in ("output_throughput", "acceptance_rate") if name in measured}
    report.show(f"GSM8K, {args.num_shots} shots: {args.model}", figures)
    report.save(args, device, figures | {"answers": answers})
    return 0
