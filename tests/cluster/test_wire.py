import pickle

import pytest
import torch

from nemo_rl.cluster.actors import serialization

TENSORS = {
    "bf16": torch.arange(100_000).bfloat16(),
    "small": torch.arange(6.0).reshape(2, 3),
    "scalar": torch.tensor(2.5, dtype=torch.float64),
    "empty": torch.empty(0, 3, dtype=torch.int32),
    "mask": torch.tensor([True, False]),
    "transposed": torch.arange(60_000.0).reshape(200, 300).T,
    "one of a column": torch.arange(6).reshape(2, 3)[1:, 1],
    "expanded": torch.ones(1).expand(5),
    "leaf": torch.ones(3, requires_grad=True),
    "parameter": torch.nn.Parameter(torch.ones(3)),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_arrives_equal_and_in_memory_of_its_own(name):
    sent = TENSORS[name]
    arrived = serialization.unpack(serialization.pack(sent))
    assert (type(arrived), arrived.dtype, arrived.requires_grad) == (type(sent), sent.dtype, sent.requires_grad)
    assert torch.equal(arrived, sent)
    before = sent.clone()
    arrived.detach().zero_()
    assert torch.equal(sent, before)


def test_a_large_tensor_is_packed_without_a_copy():
    tensor = torch.zeros(1 << 20, dtype=torch.bfloat16)
    parcel = serialization.pack({"weight": tensor, "tied": tensor})
    assert [buffer.ctypes.data for buffer in parcel.buffers] == [tensor.data_ptr()]
    assert len(parcel.data) < 1000
    arrived = serialization.unpack(parcel)
    assert arrived["weight"] is arrived["tied"]


def test_a_view_travels_without_the_rest_of_its_storage():
    assert len(pickle.dumps(serialization.pack(torch.zeros(1 << 20)[:10]))) < 1000
