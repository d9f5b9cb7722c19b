"""Throughput of an engine in this process, given all the requests at once."""

import argparse
import time
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import nano_npu
from nano_npu.bench import report, timeline, workloads
from nano_npu.cli import flags
from nano_npu.config import EngineError
from nano_npu.request import SamplingParams
from nano_npu.trace import StepTrace

if TYPE_CHECKING:
    from nano_npu import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Measurement(NamedTuple):
    """One timed run."""

    device: str | None
    outputs: list[Any]  # one for each prompt, with its `text`
    figures: report.Figures


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `measure` reads, and the engine's flags."""
    parser.add_argument("--profile", metavar="FOLDER", help="write a profiler's trace of the timed run")
    parser.add_argument("--timeline", type=report.output_file, metavar="FILE", help="draw the run as HTML")
    flags.add_engine_flags(parser)
    parser.set_defaults(seed=0)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compare", action="store_true", help="run again without --speculative-config")
    report.add_flags(parser)
    workloads.add_flags(parser)
    add_engine_flags(parser)
    parser.set_defaults(model=DEFAULT_MODEL)


def measure(
    llm: "LLM", prompts: list[Any], params: list[SamplingParams], args: argparse.Namespace
) -> Measurement:
    """Time one call of `generate`."""
    device = llm.engine.device
    steps: list[StepTrace] = []
    if args.timeline:
        llm.engine.tracers.append(steps.append)
    before = llm.stats()
    profiler = device.profile(args.profile) if args.profile else nullcontext()
    with profiler:
        start = time.perf_counter()
        outputs = [result.outputs[0] for result in llm.generate(prompts, params)]
        duration = time.perf_counter() - start
    if errors := [output.error for output in outputs if output.error]:
        raise EngineError(f"{len(errors)} of {len(outputs)} requests failed: {errors[0]}")
    if args.timeline:
        args.timeline.write_text(timeline.draw(steps, f"{args.model} on {device.name}"), encoding="utf-8")

    totals = {name: count - before[name] for name, count in llm.stats().items()}
    output_tokens = sum(len(output.token_ids) for output in outputs)
    figures: report.Figures = {
        "requests": len(outputs),
        "duration": duration,
        "input_tokens": totals["prompt_tokens"],
        "cached_input_tokens": totals["cached_tokens"],
        "output_tokens": output_tokens,
        **report.throughputs(len(outputs), totals["prompt_tokens"], output_tokens, duration),
        "steps": totals["steps"],
        "graph_replays": totals["graph_replays"],
        "preemptions": totals["preemptions"],
    }
    if args.speculative_config:
        figures |= report.acceptance(totals["draft_tokens"], totals["accepted_tokens"])
    return Measurement(device.name, outputs, figures)


def _run_workload(args: argparse.Namespace) -> Measurement:
    def params(tasks: list[workloads.Task]) -> list[SamplingParams]:
        return [
            SamplingParams(temperature=args.temperature, max_tokens=task.output_len, ignore_eos=True)
            for task in tasks
        ]

    with nano_npu.LLM(**flags.engine_options(args)) as llm:
        vocab_size = llm.engine.model_config.vocab_size
        tasks = workloads.make(args, llm.tokenizer, vocab_size)
        warm_up = workloads.warm_up(tasks, 1, llm.tokenizer, vocab_size)
        llm.generate([task.prompt for task in warm_up], params(warm_up), use_tqdm=False)
        measured = measure(llm, [task.prompt for task in tasks], params(tasks), args)

    num_missing = sum(task.output_len for task in tasks) - measured.figures["output_tokens"]
    if num_missing > 0:
        measured.figures["tokens_cut_by_max_model_len"] = num_missing
    return measured


def run(args: argparse.Namespace) -> int:
    workloads.settle(args)
    if args.compare and not args.speculative_config:
        raise ValueError(
            """--compare needs drafts to compare; add --speculative-config '{"method": "ngram"}'"""
        )
    measured = _run_workload(args)
    figures = measured.figures
    if args.compare:
        without_drafts = {"speculative_config": None, "profile": None, "timeline": None}
        baseline = _run_workload(argparse.Namespace(**vars(args) | without_drafts))
        pairs = zip(measured.outputs, baseline.outputs, strict=True)
        figures |= {
            "baseline_steps": baseline.figures["steps"],
            "baseline_output_throughput": baseline.figures["output_throughput"],
            "speedup": figures["output_throughput"] / baseline.figures["output_throughput"],
            "identical_outputs": sum(one.token_ids == other.token_ids for one, other in pairs),
        }
    report.show(f"{args.model} on {measured.device}", figures)
    report.save(args, measured.device, figures)
    return 0
