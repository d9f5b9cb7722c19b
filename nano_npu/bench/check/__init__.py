"""`bench.py check`: tests whether a device's operators, graphs and collectives give the expected results.

Each operator is compared with its definition (its reference implementation in PyTorch). recipes.py has the
work that covers every feature, and model.py runs the user's own model instead.
"""

import argparse
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from nano_npu import operators
from nano_npu.bench import report
from nano_npu.bench.check.audit import TOLERANCE, Audit, Finding, worst
from nano_npu.bench.check.collectives import compare_collectives
from nano_npu.bench.check.model import PROMPT, compare_model
from nano_npu.bench.check.recipes import Recipe, all_recipes
from nano_npu.cli.flags import add_engine_flags, as_flag, engine_options
from nano_npu.config import EngineConfig
from nano_npu.device import Device, open_device

_ROW = "{:<8}{:>7}  {:<36}{}"
_OPTIONS_WITHOUT_MODEL = {"model", "device", "tp_size", "fallback_ops"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt", default=PROMPT, metavar="TEXT", help="for --model (default: a short text)"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="TEXT", help="only the features whose names contain TEXT"
    )
    parser.add_argument("--tiny", action="store_true", help="narrow models in place of the real sizes")
    report.add_flags(parser)
    add_engine_flags(parser)
    parser.set_defaults(model="", output_json="nano-npu-check.json")


def run(args: argparse.Namespace) -> int:
    options = engine_options(args)
    if not args.model and (unused := options.keys() - _OPTIONS_WITHOUT_MODEL):
        raise ValueError(f"{as_flag(min(unused))} applies only with --model")
    config = EngineConfig.from_options(**options | {"model": args.model or "none"})
    checks = _chosen(args, config, options)
    device = _open(config, "auto")
    versions = report.versions() | device.versions()
    print(f"{device.name}: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    print(f"An error is relative to its row's largest value, and passes up to {TOLERANCE}.\n")
    print(_ROW.format("status", "error", "check", "feature"), flush=True)

    rows: list[dict[str, Any]] = []
    for feature, find in checks:
        for finding in find():
            rows.append({"feature": feature, **finding._asdict()})
            check, status, error, detail, _ = finding
            print(_ROW.format(status, "-" if error is None else f"{error:.4f}", check, feature), flush=True)
            if error is None:
                print(f"    {detail.splitlines()[0]:.200}")
            if status != "pass" and (remedy := _remedy(check, config)):
                print(f"    remedy: {remedy}")
        # Save after each feature, in case the next one hangs the card or crashes the process.
        report.save(args, device.name, {"versions": versions, "checks": rows})
    return _summarise(rows, args, config)


def _open(config: EngineConfig, dtype: str) -> Device:
    return open_device(config.device, dtype, "bfloat16", config.first_device, 0, config.fallback_ops)


def _summarise(rows: list[dict[str, Any]], args: argparse.Namespace, config: EngineConfig) -> int:
    """Print the summary, and return the exit status."""
    counts = Counter(row["status"] for row in rows)
    print(
        f"\n{counts['pass']} pass, {counts['fail']} fail, {counts['missing']} missing; see {args.output_json}"
    )
    affected: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        if row["status"] != "pass":
            if args.model and not affected:
                print(f"The first to differ: {row['check']}, in {row['place'] or row['feature']}")
            affected[row["check"]].append(row["feature"])
    for check, features in affected.items():
        print(f"{check} affects: {'; '.join(dict.fromkeys(features))}")
    if faulty := [check for check in affected if _can_fall_back(check, config)]:
        names = " ".join([*config.fallback_ops, *faulty])
        print(f"To run these as their definitions, give the engine and this check: --fallback-ops {names}")
    return int(bool(affected))


def _can_fall_back(check: str, config: EngineConfig) -> bool:
    """Whether the check names an operator that could still be replaced by its definition."""
    return check in operators.__all__ and check not in config.fallback_ops


def _remedy(check: str, config: EngineConfig) -> str | None:
    if _can_fall_back(check, config):
        return f"--fallback-ops {check}"
    if "graph" in check:
        return "--enforce-eager"
    if check.startswith(("aten.", "linear")):
        return "torch's own operators have no fallback; install another release of torch_npu and CANN"
    return None


def _chosen(
    args: argparse.Namespace, config: EngineConfig, options: dict[str, Any]
) -> Sequence[tuple[str, Callable[[], list[Finding]]]]:
    checks = [(recipe.feature, partial(_run_recipe, recipe, config)) for recipe in all_recipes(args.tiny)]
    if args.model:
        checks = [("the model", partial(compare_model, options, args.prompt))]
    if config.tp_size > 1:
        collectives = partial(compare_collectives, config.device, config.tp_size, config.fallback_ops)
        checks.append(("several devices", collectives))
    features = dict.fromkeys(feature for feature, _ in checks)
    for text in args.only or ():
        if not any(text.lower() in feature.lower() for feature in features):
            raise ValueError(f"no feature's name contains {text!r}; they are: {'; '.join(features)}")
    if not args.only:
        return checks
    return [(name, find) for name, find in checks if any(text.lower() in name.lower() for text in args.only)]


@torch.inference_mode()
def _run_recipe(recipe: Recipe, config: EngineConfig) -> list[Finding]:
    findings: list[Finding] = []
    try:
        device = _open(config, recipe.dtype)
        audit = None
        if recipe.audited:
            # Keep the audit off `device.table`, where start-up makes a test call that is allowed to fail.
            ops: Any = SimpleNamespace(**{name: getattr(device.ops, name) for name in operators.__all__})
            device.ops = ops
            audit = Audit(device)
            audit.keep_unpacked_weights()
            findings = audit.findings
        torch.default_generator.manual_seed(0)
        with audit or nullcontext():
            findings += recipe.run(device) or ()
    except Exception as error:
        findings.append(Finding.raised("the code between operators", error, traceback.format_exc()))
    return worst(findings)
