"""`bench.py check --model`: runs the user's own model in the real engine, with an `Audit` on every rank."""

from itertools import chain, zip_longest
from typing import Any

from nano_npu.batch import Batch
from nano_npu.bench.check.audit import NOTHING_TO_COMPARE, Audit, Finding, difference, worst
from nano_npu.config import EngineError
from nano_npu.graph_runner import Outputs
from nano_npu.llm import LLM
from nano_npu.plan import EAGER, GraphKey
from nano_npu.request import SamplingParams
from nano_npu.workers.worker import Call, Worker

PROMPT = "The river rises in the mountains, and flows past farms and towns to the sea. " * 8  # over a block


def compare_model(options: dict[str, Any], prompt: str) -> list[Finding]:
    """Prefill and decode a long and a short prompt together. Returns the findings of all the ranks."""
    # Each call copies its cache to the host, so the cache is small. The host also makes a step slow.
    small = {"max_model_len": None, "max_num_seqs": 4 * options.get("dp_size", 1), "step_timeout": 3600}
    options = {"num_blocks": 16} | options | small
    try:
        with LLM(**options) as llm:
            token_ids = llm.tokenizer.encode(prompt) if llm.tokenizer.backend else list(range(140))
            params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, detokenize=False)
            llm.engine.on_every_rank(start_audit)
            results = llm.generate([token_ids, token_ids[:5]], params, use_tqdm=False)
            by_rank = llm.engine.on_every_rank(collect_findings)
    except EngineError as error:  # such as from the start-up's own comparison of a replay
        return [Finding.raised("the engine", error)]
    in_order = filter(None, chain.from_iterable(zip_longest(*by_rank)))
    # An operator that runs as its definition is slow, but not wrong. And a rank's experts may get no row.
    findings = [x for x in in_order if x.status != "missing" and x.detail != NOTHING_TO_COMPARE]
    if results[0].outputs[0].finish_reason != "length":
        findings.append(
            Finding("the logits", "fail", None, "not finite; try --dtype bfloat16, and check the weights")
        )
    return worst(findings)


def start_audit(worker: Worker) -> None:
    """Make this rank compare every call of its steps, and each replay with eager execution."""
    runner = worker.runner
    model = runner.model
    audit = Audit(worker.device)
    audit.places = {id(layer): f"layer {index}" for index, layer in enumerate(model.layers)}
    audit.places[id(getattr(model, "embed", model))] = "the embedding"
    audit.places[id(model.lm_head)] = "the LM head"
    audit.places[id(runner.sampler)] = "the sampler"
    caches = [cache for layer in runner.cached_layers for cache in layer.cache]
    run_call = worker.run
    run_model = runner.graphs.run

    def audited_call(call: Call) -> Any:
        with audit:
            return run_call(call)

    def trial(key: GraphKey, batch: Batch) -> Any:
        """Return the hidden states of a pass, and undo its writes: a recurrent state advances only once."""
        saved = [cache.clone() for cache in caches]
        hidden = run_model(key, batch)["hidden"][: int(batch.on_host.num_tokens[0])].to("cpu", copy=True)
        for cache, values in zip(caches, saved, strict=True):
            cache.copy_(values)
        batch.shared.clear()
        return hidden

    def audited_model(key: GraphKey, batch: Batch) -> Outputs:
        eager_key = key._replace(mode=EAGER)
        if key.mode == EAGER:
            return run_model(key, batch)
        with audit.paused():
            replayed = trial(key, batch)
            eager = trial(eager_key, batch)
        outputs = run_model(eager_key, batch)
        audit.add(Finding.measured(f"{key.mode} graph", difference(replayed, eager), "against eager"))
        return outputs

    vars(worker).update(run=audited_call, findings=audit.findings)
    vars(runner.graphs).update(run=audited_model)


def collect_findings(worker: Worker) -> list[Finding]:
    return vars(worker)["findings"]
