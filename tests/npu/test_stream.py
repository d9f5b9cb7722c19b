"""The events and uploads that a card keeps from one step to the next."""

import numpy as np
import pytest
import torch

from nano_npu.device import open_device


@pytest.fixture
def device(values):
    return open_device("npu", "auto", "bfloat16", index=0, seed=0)


def test_an_event_is_recorded_on_whichever_stream_is_current(device, monkeypatch):
    recorded = []
    monkeypatch.setattr(torch.npu.Event, "record", lambda event, stream: recorded.append(stream))
    event, default, other = device.new_event(), torch.npu.current_stream(), torch.npu.Stream()
    event.record()
    with torch.npu.stream(other):
        event.record()
    event.record()
    assert recorded == [default, other, default]


@pytest.mark.parametrize("is_done", [True, False])
def test_a_pinned_buffer_is_reused_only_once_the_device_has_read_it(device, monkeypatch, is_done):
    target = device.zeros([3], torch.int32)
    recorded_after = []
    monkeypatch.setattr(torch.npu.Event, "record", lambda *_: recorded_after.append(target.tolist()))
    monkeypatch.setattr(torch.npu.Event, "query", lambda _: is_done or not recorded_after)
    device.upload_into(target, np.array([1, 2, 3], np.int32))
    assert recorded_after == [[1, 2, 3]]

    device.upload_into(target, np.array([4, 5, 6], np.int32))
    assert target.tolist() == [4, 5, 6]
    pinned, _, _ = device.upload_buffers((3,), torch.int32)
    assert pinned.tolist() == ([4, 5, 6] if is_done else [1, 2, 3])
