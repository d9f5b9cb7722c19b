"""The first hour on a card: do its operators, graphs and collectives give what the engine expects?"""

import argparse
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nano_npu.bench import report
from nano_npu.bench.check.audit import Audit
from nano_npu.bench.check.collectives import compare_collectives
from nano_npu.bench.check.findings import TOLERANCE, Finding, worst
from nano_npu.bench.check.recipes import Recipe, all_recipes
from nano_npu.config import check_number
from nano_npu.device import open_device

_ROW = "{:<8}{:>7}  {:<36}{}"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["auto", "npu", "cpu"], default="auto")
    parser.add_argument(
        "--tp-size", "--tp", type=int, default=1, metavar="N", help="also check collectives among N devices"
    )
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="only the features whose names hold a TEXT")
    parser.add_argument("--tiny", action="store_true", help="narrow models in place of the real sizes")
    report.add_flags(parser)
    parser.set_defaults(output_json="nano-npu-check.json")


def run(args: argparse.Namespace) -> int:
    check_number("--tp-size", args.tp_size, 1, whole=True)
    checks = _chosen(args)
    device = open_device(args.device, "auto", "bfloat16", 0, seed=0)
    versions = report.versions() | device.versions()
    print(f"{device.name}: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    print(f"An error is relative to its row's largest value, and passes up to {TOLERANCE}.\n")
    print(_ROW.format("status", "error", "check", "feature"), flush=True)

    rows: list[dict[str, Any]] = []
    for feature, find in checks:
        for finding in find():
            rows.append({"feature": feature, **finding._asdict()})
            _show(feature, finding)
        # After each, in case the next one hangs the card or ends the process.
        report.save(args, device.name, {"versions": versions, "checks": rows})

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
    return int(bool(affected))


def _chosen(args: argparse.Namespace) -> list[tuple[str, Callable[[], list[Finding]]]]:
    checks = [(recipe.feature, partial(_follow, recipe, args.device)) for recipe in all_recipes(args.tiny)]
    if args.tp_size > 1:
        checks.append(("several devices", partial(compare_collectives, args.device, args.tp_size)))
    features = dict.fromkeys(feature for feature, _ in checks)
    for text in args.only or ():
        if not any(text.lower() in feature.lower() for feature in features):
            raise ValueError(f"no feature's name holds {text!r}; they are: {'; '.join(features)}")
    return [check for check in checks if any(text.lower() in check[0].lower() for text in args.only or [""])]


@torch.inference_mode()
def _follow(recipe: Recipe, device_name: str) -> list[Finding]:
    findings: list[Finding] = []
    try:
        device = open_device(device_name, recipe.dtype, "bfloat16", 0, seed=0)
        if recipe.audited:
            Audit(device, findings)
        torch.default_generator.manual_seed(0)
        findings += recipe.run(device) or ()
    except Exception as error:
        findings.append(Finding.raised("the code between operators", error, traceback.format_exc()))
    return worst(findings)


def _show(feature: str, finding: Finding) -> None:
    check, status, error, detail = finding
    print(_ROW.format(status, "-" if error is None else f"{error:.4f}", check, feature), flush=True)
    if error is None:
        print(f"    {detail.splitlines()[0]:.200}")
