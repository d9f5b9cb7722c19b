"""`LLM`'s interface: what goes in, what comes out, and what is refused."""

import dataclasses
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nano_npu import LLM, Logprob, SamplingParams, request
from tests.support import tiny

OPTIONS = {"dtype": "float32", "block_size": 4, "max_model_len": 64, "max_num_seqs": 4}
GREEDY = SamplingParams(temperature=0, max_tokens=6)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def folder():
    return tiny.build("qwen3")


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, **OPTIONS) as llm:
        yield llm


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def test_forms_of_a_prompt(folder, llm):
    ids = list("Héllo, world".encode())
    forms = [
        "Héllo, world",
        {"prompt": "Héllo, world"},
        {"prompt_token_ids": ids},
        {"prompt_token_ids": np.array(ids)},
    ]
    results = llm.generate(forms[0], GREEDY) + llm.generate(forms[1:], GREEDY)
    expected = tiny.greedy(folder, ids, 6)
    assert tokens(results) == 4 * [expected]
    assert [result.prompt for result in results] == [forms[0], forms[0], None, None]
    assert [result.prompt_token_ids for result in results] == 4 * [ids]
    assert [result.num_cached_tokens for result in results] == [0, 12, 12, 12]
    (output,) = results[0].outputs
    assert (output.text, output.finish_reason) == (bytes(expected).decode(errors="replace"), "length")
    assert llm.generate([]) == []


def test_results_keep_the_order_of_the_prompts(llm):
    lengths = [9, 1, None, 4, 2, 7]
    params = [SamplingParams(n=2, max_tokens=length, ignore_eos=True) for length in lengths]
    results = llm.generate(6 * ["abc"], params)
    assert [[len(output.token_ids) for output in result.outputs] for result in results] == [
        2 * [length or 61] for length in lengths
    ]
    assert [output.index for output in results[0].outputs] == [0, 1]


def test_chat(folder, llm):
    ids = [tiny.IM_START, *b"user\nHi", tiny.EOS, *b"\n", tiny.IM_START, *b"assistant\n"]
    results = llm.chat(HI, GREEDY) + llm.chat([HI, HI], GREEDY)
    assert [result.prompt_token_ids for result in results] == 3 * [ids]
    assert tokens(results) == 3 * [tiny.greedy(folder, ids, 6)]
    (result,) = llm.chat(
        HI,
        chat_template="{{ mood }} {{ tools[0].name }}",
        tools=[{"name": "f"}],
        chat_template_kwargs={"mood": "calm"},
    )
    assert result.prompt == "calm f"


def test_a_stop_string_ends_the_request_in_the_engine(llm):
    before = llm.stats()["steps"]
    params = SamplingParams(max_tokens=50, stop="cd", structured_outputs={"regex": "abcd[a-z]{40}"})
    (output,) = llm.generate("x", params)[0].outputs
    assert (output.text, output.token_ids) == ("ab", [*b"abcd"])
    assert (output.finish_reason, output.stop_reason) == ("stop", "cd")
    assert llm.stats()["steps"] - before <= 5
    assert llm.stats()["used_blocks"] == 0


def test_the_progress_bar_can_be_hidden(llm, capsys):
    llm.generate("a", GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate("a", GREEDY)
    assert "1/1" in capsys.readouterr().err


def test_threads_take_turns(folder, llm):
    prompts = [tiny.prompt(5, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda ids: tokens(llm.generate([ids], GREEDY))[0], prompts))
    assert answers == [tiny.greedy(folder, ids, 6) for ids in prompts]


def test_ctrl_c_leaves_the_engine_usable(folder, llm, monkeypatch):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine, "tracers", [lambda _: signal.raise_signal(signal.SIGINT)])
        llm.generate(9 * ["abc"], GREEDY)
    signal.signal(signal.SIGINT, previous)
    assert [llm.stats()[name] for name in ("used_blocks", "running", "waiting")] == [0, 0, 0]
    assert tokens(llm.generate("abc", GREEDY)) == [tiny.greedy(folder, [*b"abc"], 6)]


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "the prompt is empty"),
        ("a" * 64, {}, "it has 64 tokens and the output needs 1, .* max_model_len=64"),
        ({"prompt_token_ids": [1, 320]}, {}, "token id 320 in the prompt is out of range"),
        ({"prompt_token_ids": [-1]}, {}, "token id -1 in the prompt"),
        ({"prompt_token_ids": [1.5]}, {}, "integer token ids"),
        ({"prompt": None}, {}, "must be a string"),
        ({"text": "a"}, {}, "a prompt must be a string, or a dict"),
        (HI[0], {}, "a prompt must be a string, or a dict"),
        ({"prompt": "a", "multi_modal_data": {"image": b""}}, {}, "takes only text"),
        ({"prompt": "a", "multi_modal_data": {"video": b""}}, {}, "no video"),
        ("a", {"stop_token_ids": [320]}, "320 in stop_token_ids"),
        ("a", {"logit_bias": {320: 1}}, "320 in logit_bias"),
        ("a", {"logprobs": 321}, "logprobs must be an integer from 0 to 320"),
        ("a", {"structured_outputs": {"regex": "("}}, "cannot use structured_outputs"),
        ("a", {"structured_outputs": {}}, "exactly one of"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(llm, prompt, params, message):
    before = llm.stats()
    with pytest.raises(ValueError, match=message):
        llm.generate(["fine", prompt], [GREEDY, SamplingParams(**params)])
    assert llm.stats() == before


@pytest.mark.parametrize(
    ("params", "message"), [([GREEDY], "1 sampling_params for 2 prompts"), ({"n": 1}, "must be a Samp")]
)
def test_parameters_that_do_not_match_the_prompts(llm, params, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(["a", "b"], params)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"n": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"repetition_penalty": 0},
        {"logit_bias": {1: float("inf")}},
        {"seed": "1"},
        {"stop": [""]},
    ],
    ids=str,
)
def test_bad_parameters_are_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        SamplingParams(**params)


def test_the_models_own_defaults_and_closing(folder, tmp_path):
    tiny.write_json(tiny.copy(folder, tmp_path) / "generation_config.json", {"top_k": 1})
    with LLM(tmp_path, **OPTIONS) as llm:
        assert tokens(llm.generate("abc")) == [tiny.greedy(folder, [*b"abc"], 16)]
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        llm.generate("abc")


def test_a_config_alone_takes_token_ids(tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.config("llama"))
    with LLM(tmp_path, load_format="dummy", **OPTIONS) as llm:
        (output,) = llm.generate({"prompt_token_ids": [1, 2]}, SamplingParams(ignore_eos=True))[0].outputs
        assert (output.text, len(output.token_ids)) == ("", 16)
        for prompt, params in [
            ("a", {}),
            ([1], {"stop": "a"}),
            ([1], {"structured_outputs": {"regex": "a"}}),
        ]:
            with pytest.raises(ValueError, match="needs a tokenizer"):
                llm.generate([prompt], SamplingParams(**params))


def test_images_beside_a_prompt_and_in_a_chat(tmp_path):
    folder, picture = tiny.build("qwen3_vl"), tiny.image()
    picture.save(path := tmp_path / "picture.png")
    parts = [{"type": "image_url", "image_url": {"url": str(path)}}, {"type": "text", "text": "What?"}]
    with LLM(folder, **OPTIONS) as llm:
        (chat,) = llm.chat([{"role": "user", "content": parts}], GREEDY)
        (plain,) = llm.generate({"prompt": chat.prompt, "multi_modal_data": {"image": picture}}, GREEDY)
    assert (chat.prompt.count("<|image_pad|>"), chat.prompt_token_ids.count(tiny.IMAGE)) == (1, 6)
    assert tokens([chat, plain]) == 2 * [tiny.greedy(folder, chat.prompt_token_ids, 6, [picture])]


def test_numpy_numbers_and_iterators_are_taken():
    params = SamplingParams(max_tokens=np.int64(3), top_p=np.float32(0.5), stop_token_ids=iter([7]))
    assert (type(params.max_tokens), params.top_p, params.stop_token_ids) == (int, 0.5, [7])


def test_extra_args_that_no_processor_reads_are_refused():
    with (
        LLM(tiny.build("llama"), graph_mode="none") as llm,
        pytest.raises(ValueError, match="none is loaded"),
    ):
        llm.generate("Hi", SamplingParams(extra_args={"x": 1}))


def test_decoded_token_survives_asdict_and_shows_in_repr(llm):
    params = SamplingParams(max_tokens=1, logprobs=0, prompt_logprobs=0, logit_bias={ord("z"): 100})
    (result,) = llm.generate("ab", params)
    plain = dataclasses.asdict(result)
    entry = plain["outputs"][0]["logprobs"][0][ord("z")]
    assert isinstance(entry, Logprob) and entry.decoded_token == "z"
    assert plain["prompt_logprobs"][1][ord("b")].decoded_token == "b"
    assert "decoded_token='z'" in repr(result) and "decoded_token='b'" in repr(result)


def test_a_prompts_ids_are_scanned_once_even_if_it_is_sent_to_another_process(monkeypatch):
    scanned = []
    as_token_ids = request.as_token_ids

    def spy(name, values):
        scanned.append(name)
        return as_token_ids(name, values)

    monkeypatch.setattr(request, "as_token_ids", spy)
    prompt = request.Prompt([5, 99, 1])
    request.check_request([prompt], GREEDY, vocab_size=100, max_model_len=8)
    sent = pickle.loads(pickle.dumps(prompt))
    request.check_request([prompt, sent], GREEDY, vocab_size=100, max_model_len=8)
    with pytest.raises(ValueError, match="token id 99 in the prompt is out of range"):
        request.check_request([sent], GREEDY, vocab_size=99, max_model_len=8)
    assert scanned.count("the prompt") == 1


def test_the_error_for_a_long_prompt_can_be_pickled(llm):
    """A process pool sends a worker's exception to its parent in this way."""
    with pytest.raises(ValueError, match="too long") as caught:
        llm.generate("a" * 64)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_bad_prompt_among_many_is_named(llm):
    for bad in ("a" * 200, 5, {"prompt_token_ids": [10**6]}, {"prompt": "a", "cache_salt": 3}):
        with pytest.raises(ValueError, match=r"^the prompt at index 2: "):
            llm.generate(["a", "b", bad, "c"], GREEDY)
    with pytest.raises(ValueError, match=r"^the prompt at index 1: "):
        llm.chat([HI, [], HI], GREEDY)


def test_only_prompts_with_one_salt_share_the_cache(llm):
    prompts = [{"prompt": "A secret of some length", "cache_salt": salt} for salt in ("a", "b", None, "a")]
    hits = [llm.generate(prompt, GREEDY)[0].num_cached_tokens for prompt in prompts]
    assert hits == [0, 0, 0, 20]
