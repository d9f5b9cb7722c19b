"""The benchmarks' data files and workloads."""

import argparse
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from nano_npu.bench import gsm8k, workloads
from nano_npu.text.tokenizer import Tokenizer

RECORDS = [
    {"question": "What is Zoë\u2019s\u2028age?", "answer": "3 + 4 = 7\n#### 7"},
    {"question": "How far?", "answer": "#### 1,200"},
    {"question": "How cold?", "answer": -3},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
EXPECTED = [f"Question: {record['question']}\nAnswer:" for record in RECORDS], [7, 1200, -3]


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(smollm)


def jobs(tokenizer, *flags, seed=0, vocab_size=49152):
    parser = argparse.ArgumentParser()
    workloads.add_flags(parser)
    args = parser.parse_args(map(str, flags), argparse.Namespace(seed=seed))
    workloads.settle(args)
    return workloads.make(args, tokenizer, vocab_size)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        ("\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig"),
        "\r\n".join(LINES).encode("utf-16"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    ],
    ids=["lines", "notepad", "powershell", "joined", "list", "indented list", "jq"],
)
def test_files_as_people_save_them(tmp_path, content):
    (path := tmp_path / "data").write_bytes(content)
    assert gsm8k.questions(str(path), 0, 10) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINES[0]}\n\n{LINES[1][:-1]}\n{LINES[2]}".encode(), "line 3: not valid JSON"),
        (f"[\n{LINES[0]},\n{LINES[1][:9]}".encode(), "not valid JSON .* line 3 column"),
        (f"[\n{LINES[0]},\n{LINES[1]}".encode(), "not valid JSON .* line 3 column"),
        (f'[\r\n{LINES[0]},\r\n\r\n{{"prompt": "x"}}\r\n]'.encode(), 'line 4: expected {"question"'),
        (f'{LINES[0]}\n{{"question": "x", "answer": "none"}}'.encode(), "line 2: expected"),
        (f"{LINES[0]}\n17".encode(), "line 2: expected"),
        (f'{LINES[1]}\n{{"question": "é"}}'.encode("latin-1"), "line 2: not UTF-8"),
        (b"\n\n", "no records"),
        (None, "cannot read .*No such file"),
    ],
)
def test_a_bad_file_names_the_line(tmp_path, content, message):
    if content:
        (tmp_path / "data").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        gsm8k.questions(str(tmp_path / "data"), 0, 10)


def test_a_download_is_cached_only_if_it_is_good(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, path = f"http://127.0.0.1:{server.server_port}/test.jsonl", tmp_path / "test.jsonl"
        with pytest.raises(ValueError, match=r"cannot download .*404.* give its path"):
            gsm8k.questions(url, 0, 10)
        path.write_text("<html>Please log in</html>")
        with pytest.raises(ValueError, match="line 1: not valid JSON"):
            gsm8k.questions(url, 0, 10)
        assert not list((tmp_path / "cache" / "nano-npu").iterdir())
        path.write_text("\n".join(LINES), encoding="utf-8")
        assert gsm8k.questions(url, 0, 10) == EXPECTED
        server.shutdown()
    assert gsm8k.questions(url, 0, 10) == EXPECTED


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 * 2 = $<<9*2=18>>18 a day.\n#### 18\n\nThat makes 2 answers.", 18),
        ("She has 3, then 1,250,000.", 1250000),
        ("It costs $2.50.", 2.5),
        ("#### -$10", -10),
        ("16-3", 3),
        ("about 12\n####", 12),
        ("I do not know.", None),
    ],
)
def test_final_number(text, number):
    assert gsm8k.final_number(text) == number


def test_the_published_test_set(shared):
    path = shared / "datasets/gsm8k/test.jsonl"
    labels = [json.loads(line)["answer"].split("#### ")[1] for line in path.read_bytes().splitlines()]
    prompts, answers = gsm8k.questions(str(path), 5, 2000)
    assert answers == [int(label.replace(",", "")) for label in labels[5:]]
    assert {prompt.count("Question:") for prompt in prompts} == {6}


def test_the_workload_of_nano_vllm_has_its_published_total(tokenizer):
    made = jobs(tokenizer, "--workload", "nano-vllm")
    assert (len(made), sum(job.output_len for job in made)) == (256, 133_966)


def test_random_prompts_fit_a_small_vocabulary_and_follow_the_seed(tokenizer):
    flags = "--num-prompts", 32, "--input-len", "30-33", "--output-len", 5
    made = jobs(tokenizer, *flags, vocab_size=40)
    assert {(len(job.prompt), job.output_len) for job in made} == {(30, 5), (31, 5), (32, 5), (33, 5)}
    assert {token for job in made for token in job.prompt} == set(range(40)) - tokenizer.special_ids
    assert jobs(tokenizer, *flags) == jobs(tokenizer, *flags) != jobs(tokenizer, *flags, seed=1)


def test_a_copy_prompt_has_the_length_asked_for(tokenizer):
    (job,) = jobs(tokenizer, "--workload", "copy", "--input-len", 90)
    task, copy = tokenizer.decode(job.prompt).split("\n\nCopy:\n")
    assert len(job.prompt) == 90
    assert task.split("Text:\n")[1].startswith(copy + " ")
    with pytest.raises(ValueError, match="--input-len above"):
        jobs(tokenizer, "--workload", "copy", "--input-len", 9)


def test_sharegpt_takes_whole_first_exchanges(tokenizer, tmp_path):
    talks = [
        ["Hi", " one two three", "More"],
        [],
        ["Alone"],
        [" ", "Empty"],
        ["Long", " one" * 30],
        ["Yes", "No"],
    ]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps([{"conversations": [{"value": text} for text in talk]} for talk in talks]))
    flags = "--sharegpt", path, "--max-total-len", 30, "--num-prompts"
    assert sorted(jobs(tokenizer, *flags, 2)) == [("Hi", 3), ("Yes", 1)]
    assert sorted(jobs(tokenizer, *flags, 3, "--output-len", 9)) == [("Hi", 9), ("Long", 9), ("Yes", 9)]
    with pytest.raises(ValueError, match="only 2 exchanges"):
        jobs(tokenizer, *flags, 3)


@pytest.mark.parametrize("opening", ["system", "gpt", "Instructions"])
def test_sharegpt_starts_at_the_first_question(tokenizer, tmp_path, opening):
    turns = [(opening, "Be kind."), ("Human", "Hi"), ("gpt", " one two three")]
    path = tmp_path / "sharegpt.json"
    path.write_text(json.dumps([{"conversations": [{"from": who, "value": text} for who, text in turns]}]))
    assert jobs(tokenizer, "--sharegpt", path, "--num-prompts", 1) == [("Hi", 3)]


def test_a_published_sharegpt_file(tokenizer, shared):
    path = shared / "datasets/sharegpt/dummy_conversation.json"
    openings = [talk["conversations"][0]["value"] for talk in json.loads(path.read_text())]
    made = jobs(tokenizer, "--sharegpt", path, "--num-prompts", len(openings))
    assert sorted(job.prompt for job in made) == sorted(openings)
