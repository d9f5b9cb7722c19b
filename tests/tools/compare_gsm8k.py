"""Compare the answers of `bench.py gsm8k` with those of transformers in float32.

It takes minutes, so it is not in CI. Run `python -m tests.tools.compare_gsm8k`;
unknown flags go to the benchmark.
"""

import argparse
import copy
import json
import sys
import tempfile
from pathlib import Path

import torch
from tqdm import tqdm

from nano_npu.bench import gsm8k, main, offline

NUM_SHOTS = 5
BATCH = 10


@torch.inference_mode()
def reference(model_name, prompts, max_tokens):
    """Greedy continuations. The shots are computed once, and padding goes between them and each question."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    encoded = tokenizer(prompts).input_ids
    shots = encoded[0][:-1]
    while any(ids[: len(shots)] != shots for ids in encoded):
        shots.pop()
    shots_cache = model(torch.tensor([shots]), logits_to_keep=1).past_key_values
    texts = []
    for first in tqdm(range(0, len(prompts), BATCH), "transformers"):
        questions = [ids[len(shots) :] for ids in encoded[first : first + BATCH]]
        width = max(map(len, questions))
        tokens = torch.tensor([[0] * (width - len(ids)) + ids for ids in questions])
        mask = torch.tensor(
            [[1] * len(shots) + [0] * (width - len(ids)) + [1] * len(ids) for ids in questions]
        )
        cache = copy.deepcopy(shots_cache)
        cache.batch_repeat_interleave(len(questions))
        running = outputs = [[] for _ in questions]
        while running:
            positions = mask.cumsum(1)[:, -tokens.shape[1] :] - 1
            logits = model(tokens, mask, positions, cache, logits_to_keep=1).logits
            for output, token in zip(running, logits.argmax(-1).flatten().tolist(), strict=True):
                output.append(token)
            rows = [
                row
                for row, ids in enumerate(running)
                if len(ids) < max_tokens
                and ids[-1] != tokenizer.eos_token_id
                and gsm8k.STOP not in tokenizer.decode(ids)
            ]
            if 0 < len(rows) < len(running):
                cache.batch_select_indices(torch.tensor(rows))
            running = [running[row] for row in rows]
            tokens = logits[rows].argmax(-1)
            mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
        texts += [tokenizer.decode(ids, skip_special_tokens=True).partition(gsm8k.STOP)[0] for ids in outputs]
    return texts


def compare():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=offline.DEFAULT_MODEL)
    parser.add_argument("--data", default=gsm8k.TEST_SET)
    parser.add_argument("--num-questions", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--cache", type=Path, help="keeps transformers' answers for the next run")
    parser.add_argument("--reference-only", action="store_true", help="fill the cache and stop")
    args, bench_flags = parser.parse_known_args()

    prompts, _ = gsm8k.questions(args.data, NUM_SHOTS, args.num_questions)
    task = [args.model, prompts, args.max_tokens]
    saved = json.loads(args.cache.read_text()) if args.cache and args.cache.exists() else {}
    theirs = saved["texts"] if saved.get("task") == task else reference(*task)
    if args.cache:
        args.cache.write_text(json.dumps({"task": task, "texts": theirs}))
    if args.reference_only:
        return 0

    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        sizes = {"num-shots": NUM_SHOTS, "num-questions": args.num_questions, "max-tokens": args.max_tokens}
        flags = [f"--{name}={value}" for name, value in sizes.items()]
        main(
            [
                "gsm8k",
                "--model",
                args.model,
                "--data",
                args.data,
                "--output-json",
                str(results),
                *flags,
                *bench_flags,
            ]
        )
        ours = [answer["text"] for answer in json.loads(results.read_text())["results"]["answers"]]
    pairs = list(zip(ours, theirs, strict=True))
    for number, (one, other) in enumerate(pairs, 1):
        if one != other:
            print(f"Question {number}\n  ours:         {one!r}\n  transformers: {other!r}")
    same_answers = sum(gsm8k.final_number(one) == gsm8k.final_number(other) for one, other in pairs)
    print(f"{same_answers} of {len(pairs)} agree on the answer, {sum(a == b for a, b in pairs)} on the text.")
    return int(same_answers < len(pairs))


if __name__ == "__main__":
    sys.exit(compare())
