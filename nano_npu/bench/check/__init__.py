"""`bench.py check`: tests whether a device's operators, graphs and collectives give the expected results.

Each operator is compared with its definition (its reference implementation in PyTorch).
"""

import argparse
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from nano_npu import operators
from nano_npu.bench import report
from nano_npu.bench.check.audit import TOLERANCE, Audit, Finding, worst
from nano_npu.bench.check.collectives import compare_collectives
from nano_npu.bench.check.recipes import Recipe, all_recipes
from nano_npu.cli.flags import check_at_least
from nano_npu.device import Device, open_device

_ROW = "{:<8}{:>7}  {:<36}{}"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, npu, cpu, a registered name, or module:Class")
    parser.add_argument(
        "--fallback-ops", nargs="+", default=(), metavar="NAME", help="operators to run as their definitions"
    )
    parser.add_argument(
        "--tp-size", "--tp", type=int, default=1, metavar="N", help="also check collectives among N devices"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="TEXT", help="only the features whose names contain TEXT"
    )
    parser.add_argument("--tiny", action="store_true", help="narrow models in place of the real sizes")
    report.add_flags(parser)
    parser.set_defaults(output_json="nano-npu-check.json")


def run(args: argparse.Namespace) -> int:
    check_at_least(args, tp_size=1)
    checks = _chosen(args)
    device = _open(args, "auto")
    versions = report.versions() | device.versions()
    print(f"{device.name}: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    print(f"An error is relative to its row's largest value, and passes up to {TOLERANCE}.\n")
    print(_ROW.format("status", "error", "check", "feature"), flush=True)

    rows: list[dict[str, Any]] = []
    for feature, find in checks:
        for finding in find():
            rows.append({"feature": feature, **finding._asdict()})
            check, status, error, detail = finding
            print(_ROW.format(status, "-" if error is None else f"{error:.4f}", check, feature), flush=True)
            if error is None:
                print(f"    {detail.splitlines()[0]:.200}")
            if status != "pass" and _has_remedy(check, args):
                print(f"    remedy: --fallback-ops {check}")
        # Save after each feature, in case the next one hangs the card or crashes the process.
        report.save(args, device.name, {"versions": versions, "checks": rows})
    return _summarise(rows, args)


def _open(args: argparse.Namespace, dtype: str) -> Device:
    return open_device(args.device, dtype, "bfloat16", index=0, seed=0, fallback_ops=args.fallback_ops)


def _summarise(rows: list[dict[str, Any]], args: argparse.Namespace) -> int:
    """Print the summary, and return the exit status."""
    counts = Counter(row["status"] for row in rows)
    print(
        f"\n{counts['pass']} pass, {counts['fail']} fail, {counts['missing']} missing; see {args.output_json}"
    )
    affected = defaultdict(list)
    for row in rows:
        if row["status"] != "pass":
            affected[row["check"]].append(row["feature"])
    for check, features in affected.items():
        print(f"{check} affects: {'; '.join(dict.fromkeys(features))}")
    if faulty := [check for check in affected if _has_remedy(check, args)]:
        names = " ".join([*args.fallback_ops, *faulty])
        print(f"To run these as their definitions, give the engine and this check: --fallback-ops {names}")
    return int(bool(affected))


def _has_remedy(check: str, args: argparse.Namespace) -> bool:
    """Whether the check names an operator that could still be replaced by its definition."""
    return check in operators.__all__ and check not in args.fallback_ops


def _chosen(args: argparse.Namespace) -> Sequence[tuple[str, Callable[[], list[Finding]]]]:
    checks = [(recipe.feature, partial(_run_recipe, recipe, args)) for recipe in all_recipes(args.tiny)]
    if args.tp_size > 1:
        checks.append(
            ("several devices", partial(compare_collectives, args.device, args.tp_size, args.fallback_ops))
        )
    features = dict.fromkeys(feature for feature, _ in checks)
    for text in args.only or ():
        if not any(text.lower() in feature.lower() for feature in features):
            raise ValueError(f"no feature's name contains {text!r}; they are: {'; '.join(features)}")
    if not args.only:
        return checks
    return [(name, find) for name, find in checks if any(text.lower() in name.lower() for text in args.only)]


@torch.inference_mode()
def _run_recipe(recipe: Recipe, args: argparse.Namespace) -> list[Finding]:
    findings: list[Finding] = []
    try:
        device = _open(args, recipe.dtype)
        if recipe.audited:
            Audit(device, findings)
        torch.default_generator.manual_seed(0)
        findings += recipe.run(device) or ()
    except Exception as error:
        findings.append(Finding.raised("the code between operators", error, traceback.format_exc()))
    return worst(findings)
