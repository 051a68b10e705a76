"""A common mistake gets a message that says what was expected, what came, and what to do."""

import io

import pytest
import torch

import tensorferry as ferry

X = torch.ones(2, 4)
MODULE = torch.nn.Linear(4, 2)


def load_renamed(rename):
    ferry.save({"a": X, "b": X}, "two.safetensors")
    ferry.load_into({"a": X.clone()}, "two.safetensors", rename=rename)


def save_streamed():
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
    with ferry.torch.stream_layers(model, "60kB", "cpu"):
        ferry.save(model, "model")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ferry.copy(MODULE, MODULE), r"expected a tensor, .* Linear: give its state_dict"),
        (lambda: ferry.copy(X, 3), "expected a tensor, but got an object of type int"),
        (lambda: ferry.copy(X, [X]), "Tensor as the destination and list as the source. Give two"),
        (lambda: ferry.copy({"a": X}, X), "dict as the destination and Tensor as the source"),
        (lambda: ferry.copy({"a": X}, {"b": X}), "destination lacks 'b'. Give both the same keys"),
        (lambda: ferry.copy(X, X.to_sparse()), "sparse_coo: give its to_dense"),
        (lambda: ferry.to(MODULE, "cpu", scale=2), "scale or bias, give its state_dict"),
        (lambda: ferry.save("file", {"a": X}), r"be a path, not of type dict: call save\(tensors"),
        (lambda: ferry.save({"a": X}, io.BytesIO()), "not of type BytesIO.* to get bytes"),
        (save_streamed, "StreamedWeight.*: undo the streaming first"),
        (lambda: load_renamed("a"), "rename= must be a dict or a function, not 'a'"),
        (lambda: load_renamed({"b": "a"}), "both 'a' and 'b': give one of them another name"),
        (lambda: ferry.configure(threads=-1), "or 0 for the default, not -1"),
    ],
)
def test_a_mistake(mistake, words):
    with pytest.raises(ferry.Error, match=words):
        mistake()
