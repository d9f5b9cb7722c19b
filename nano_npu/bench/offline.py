"""Throughput of an engine in this process, given all the requests at once."""

import argparse
import time
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import nano_npu
from nano_npu.bench import report, timeline, workloads
from nano_npu.cli import flags
from nano_npu.config import EngineError
from nano_npu.request import SamplingParams
from nano_npu.text.outputs import CompletionOutput
from nano_npu.trace import StepTrace

if TYPE_CHECKING:
    from nano_npu import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that `measure` reads, and the engine's own."""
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
) -> tuple[list[CompletionOutput], report.Figures]:
    """Time one call of `generate`."""
    device = llm.engine.device
    steps: list[StepTrace] = []
    if args.timeline:
        llm.engine.tracers.append(steps.append)
    before = llm.stats()
    with device.profile(args.profile) if args.profile else nullcontext():
        start = time.perf_counter()
        outputs = [result.outputs[0] for result in llm.generate(prompts, params)]
        duration = time.perf_counter() - start
    if errors := [output.error for output in outputs if output.error]:
        raise EngineError(f"{len(errors)} of {len(outputs)} requests failed: {errors[0]}")
    if args.timeline:
        args.timeline.write_text(timeline.draw(steps, f"{args.model} on {device.name}"), encoding="utf-8")

    totals = {name: count - before[name] for name, count in llm.stats().items()}
    output_tokens = sum(len(output.token_ids) for output in outputs)
    return outputs, {
        "requests": len(outputs),
        "duration": duration,
        "input_tokens": totals["prompt_tokens"],
        "cached_input_tokens": totals["cached_tokens"],
        "output_tokens": output_tokens,
        **report.throughputs(len(outputs), totals["prompt_tokens"], output_tokens, duration),
        **{name: totals[name] for name in ("steps", "graph_replays", "preemptions")},
        **(
            report.acceptance(totals["draft_tokens"], totals["accepted_tokens"])
            if args.speculative_config
            else {}
        ),
    }


def _run_workload(args: argparse.Namespace) -> tuple[str, list[CompletionOutput], report.Figures]:
    def params(jobs: list[workloads.Job]) -> list[SamplingParams]:
        return [SamplingParams(temperature=args.temperature, max_tokens=n, ignore_eos=True) for _, n in jobs]

    with nano_npu.LLM(**flags.engine_options(args)) as llm:
        vocabulary = llm.tokenizer, llm.engine.model_config.vocab_size
        jobs = workloads.make(args, *vocabulary)
        warm_up = workloads.warm_up(jobs, 1, *vocabulary)
        llm.generate([job.prompt for job in warm_up], params(warm_up), use_tqdm=False)
        outputs, figures = measure(llm, [job.prompt for job in jobs], params(jobs), args)
        if (missing := sum(job.output_len for job in jobs) - figures["output_tokens"]) > 0:
            figures["tokens_cut_by_max_model_len"] = missing
        return llm.engine.device.name, outputs, figures


def run(args: argparse.Namespace) -> int:
    workloads.settle(args)
    if args.compare and not args.speculative_config:
        raise ValueError(
            """--compare needs drafts to compare; add --speculative-config '{"method": "ngram"}'"""
        )
    device, outputs, figures = _run_workload(args)
    if args.compare:
        plain = vars(args) | dict.fromkeys(["speculative_config", "profile", "timeline"])
        _, plain_outputs, baseline = _run_workload(argparse.Namespace(**plain))
        figures |= {
            "baseline_steps": baseline["steps"],
            "baseline_output_throughput": baseline["output_throughput"],
            "speedup": figures["output_throughput"] / baseline["output_throughput"],
            "identical_outputs": sum(
                a.token_ids == b.token_ids for a, b in zip(outputs, plain_outputs, strict=True)
            ),
        }
    report.show(f"{args.model} on {device}", figures)
    report.save(args, device, figures)
    return 0
