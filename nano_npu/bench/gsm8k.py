"""Few-shot accuracy on GSM8K's word problems, from an engine in this process or from a server."""

import argparse
import re
from typing import Any, NamedTuple

import nano_npu
from nano_npu.bench import client, offline, report
from nano_npu.bench.client import duration_of
from nano_npu.bench.offline import Measurement
from nano_npu.bench.workloads import load_records
from nano_npu.cli import flags
from nano_npu.config import EngineError
from nano_npu.request import SamplingParams

TEST_SET = (
    "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/test.jsonl"
)
STOP = "Question:"  # otherwise the model would invent the next problem

_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?\d+(?:,\d{3})*(?:\.\d+)?")


class Problem(NamedTuple):
    """A record of the data set."""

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
    add("--chat", action="store_true", help="give the shots as turns of a chat, for an instruct model")
    report.add_flags(parser)
    client.add_flags(parser, None)
    offline.add_engine_flags(parser)


def final_number(text: str) -> float | None:
    """Return the number after the data set's "####", or else the last number."""
    working, _, conclusion = text.partition("####")
    if numbers := _NUMBER.findall(conclusion):
        number = numbers[0]
    elif numbers := _NUMBER.findall(working):
        number = numbers[-1]
    else:
        return None
    return float(re.sub("[,$]", "", number))


def _problem(record: Any) -> Problem:
    problem = Problem(record["question"].strip(), str(record["answer"]).strip())
    if not problem.question or final_number(problem.solution) is None:
        raise ValueError
    return problem


def questions(
    source: str, num_shots: int, num_questions: int, chat: bool = False
) -> tuple[list[Any], list[float | None]]:
    """Return the prompts and their correct answers. The file's first problems are used only as examples."""
    problems = load_records(source, _problem, '{"question": "text", "answer": "text that ends in a number"}')
    shots = problems[:num_shots]
    asked = problems[num_shots : num_shots + num_questions]
    if not asked:
        raise ValueError(f"the shots take all {len(problems)} problems of {source}; lower --num-shots")
    expected = [final_number(problem.solution) for problem in asked]
    if not chat:
        examples = "".join(f"Question: {shot.question}\nAnswer: {shot.solution}\n\n" for shot in shots)
        return [f"{examples}Question: {problem.question}\nAnswer:" for problem in asked], expected
    turns = []
    for shot in shots:
        turns += [{"role": "user", "content": shot.question}, {"role": "assistant", "content": shot.solution}]
    return [[*turns, {"role": "user", "content": problem.question}] for problem in asked], expected


def _ask_engine(prompts: list[Any], args: argparse.Namespace) -> Measurement:
    if args.max_concurrency or args.request_rate or args.extra_body:
        raise ValueError(
            "the client's flags need a server; add --url, or limit this engine with --max-num-seqs"
        )
    args.model = args.model or offline.DEFAULT_MODEL
    params = SamplingParams(temperature=0, max_tokens=args.max_tokens, stop=STOP)
    with nano_npu.LLM(**flags.engine_options(args)) as llm:
        if args.chat:
            builder = llm.prompt_builder
            prompts = [builder.from_rendered(builder.render(messages)).token_ids for messages in prompts]
        return offline.measure(llm, prompts, [params] * len(prompts), args)


def _ask_server(prompts: list[Any], args: argparse.Namespace) -> Measurement:
    server = client.Client(args)
    args.model = server.model
    engine_only_options = flags.engine_options(args).keys() - {"model", "seed"}
    if engine_only_options or args.profile or args.timeline:
        raise ValueError(
            "the engine's flags, --profile and --timeline cannot reach a server; drop them or --url"
        )
    body = {"temperature": 0, "max_tokens": args.max_tokens, "stop": [STOP]}
    field = "messages" if args.chat else "prompt"
    replies = server.send([body | {field: prompt} for prompt in prompts], "Asking")
    if errors := [reply.error for reply in replies if reply.error]:
        raise EngineError(f"{len(errors)} of {len(replies)} requests to {server.url} failed: {errors[0]}")

    duration = duration_of(replies)
    counts: list[Any] = [reply.usage.get("completion_tokens") for reply in replies]
    throughput = None  # unless the server counts tokens
    if None not in counts:
        throughput = sum(counts) / duration
    figures = {"duration": duration, "output_throughput": throughput}
    return Measurement(server.describe().get("device"), replies, figures)


def run(args: argparse.Namespace) -> int:
    flags.check_at_least(args, num_questions=1, num_shots=0, max_tokens=1)
    prompts, expected = questions(args.data, args.num_shots, args.num_questions, args.chat)
    ask = _ask_server if args.url else _ask_engine
    answers = ask(prompts, args)

    graded = [
        {"expected": number, "given": final_number(output.text), "text": output.text}
        for number, output in zip(expected, answers.outputs, strict=True)
    ]
    figures = {
        "questions": len(graded),
        "accuracy": sum(answer["given"] == answer["expected"] for answer in graded) / len(graded),
        "invalid": sum(answer["given"] is None for answer in graded) / len(graded),
        "latency": answers.figures["duration"],
    }
    for name in ("output_throughput", "acceptance_rate"):
        if name in answers.figures:
            figures[name] = answers.figures[name]
    report.show(f"GSM8K, {args.num_shots} shots: {args.model}", figures)
    report.save(args, answers.device, figures | {"answers": graded})
    return 0
