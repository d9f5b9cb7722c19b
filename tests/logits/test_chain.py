"""The chain of processors, without an engine: what they are given, and what their errors do."""

import pytest
import torch

from nano_npu import LogitsProcessor, SamplingParams
from nano_npu.device import open_device
from nano_npu.logits import LogitBias, Penalties, ProcessorChain, ProcessorInput
from nano_npu.model_config import ModelConfig
from nano_npu.text.grammar_processor import Cursor, Grammar
from tests.support import tiny

VOCAB_SIZE = 260


def chain_of(processor_type):
    device = open_device("cpu", "float32", "float32", index=0, seed=0)
    return ProcessorChain(device, [processor_type(ModelConfig(tiny.build("llama")), device)])


def first_step(chain, params, num_requests=2):
    logits = torch.zeros(num_requests, VOCAB_SIZE)
    inputs = [ProcessorInput(index, index, (0,), params, [1], []) for index in range(num_requests)]
    return logits, chain.apply(logits, inputs)


def follow(look):
    """Call `look` on each output of one request, through accepted and rejected drafts."""

    class Onlooker(LogitsProcessor):
        def apply(self, logits, states, outputs):
            for output in outputs:
                look(output)
            return logits

    chain = chain_of(Onlooker)
    first_step(chain, SamplingParams(), num_requests=1)
    for new_tokens, drafts in [([5], [6]), ([6, 7], [9]), ([8], [])]:
        logits = torch.zeros(1 + len(drafts), VOCAB_SIZE)
        assert chain.apply(logits, [ProcessorInput(0, 0, (0,), None, new_tokens, drafts)]) == {}


OUTPUTS = [[], [5], [5, 6], [5, 6, 7], [5, 6, 7, 9], [5, 6, 7, 8]]


def test_an_output_that_a_processor_keeps_never_changes():
    kept = []
    follow(kept.append)
    assert kept == OUTPUTS


def test_an_output_that_a_processor_cuts_is_whole_in_the_next_step():
    seen = []

    def look(output):
        seen.append(list(output))
        del output[:-1]

    follow(look)
    assert seen == OUTPUTS


def test_other_outputs_are_not_copied():
    addresses = []
    follow(lambda output: addresses.append(id(output)))
    assert addresses[0] == addresses[1] == addresses[3] == addresses[5]
    assert addresses[2] == addresses[4]


@pytest.mark.parametrize(
    ("processor_type", "owner", "method"),
    [(Penalties, Penalties, "apply_to_rows"), (Grammar, Cursor, "_move_to")],
)
def test_an_interrupted_built_in_processor_is_not_run_again(processor_type, owner, method, monkeypatch):
    def time_out(*arguments):
        raise TimeoutError

    monkeypatch.setattr(owner, method, time_out)
    monkeypatch.setattr(Grammar, "join", lambda *arguments: Cursor(matcher=None))
    with pytest.raises(TimeoutError):
        first_step(chain_of(processor_type), SamplingParams(presence_penalty=1))


@pytest.mark.parametrize("spoil", [lambda logits: None, lambda logits: logits[:, 1:], torch.Tensor.double])
def test_a_wrong_result_fails_the_requests_and_changes_no_logits(spoil):
    class Spoiler(LogitsProcessor):
        def apply(self, logits, states, outputs):
            return spoil(logits.add_(1))

    logits, errors = first_step(chain_of(Spoiler), SamplingParams())
    assert ["apply must return" in str(errors[sample]) for sample in (0, 1)] == [True, True]
    assert not logits.any()


def test_choices_share_their_biases_until_one_ends():
    chain = chain_of(LogitBias)
    params = SamplingParams(logit_bias={3: 2.0})
    for bias in (2.0, -1.0):
        params.logit_bias[3] = bias
        logits, _ = first_step(chain, params)
        assert logits[:, 3].tolist() == logits.sum(1).tolist() == [bias, bias]
        assert chain.members[0].states[0] is chain.members[1].states[0]
        chain.forget(0)
        chain.forget(1)
    assert chain.processors[0].converted == {}
