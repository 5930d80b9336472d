import pytest
import torch

from monai_ext.bundle import start_from
from monai_ext.data import InputError


def create_network():
    return torch.nn.ModuleDict({"model": torch.nn.Linear(2, 3), "net": torch.nn.Linear(3, 1)})


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "module._orig_mod."])
@pytest.mark.parametrize("wrapper_key", [None, "model", "state_dict", "model_state_dict"])
def test_wrapped_and_prefixed_weights_are_loaded(tmp_path, wrapper_key, prefix):
    expected, network = create_network().state_dict(), create_network()
    weights = {prefix + name: tensor for name, tensor in expected.items()}
    torch.save({wrapper_key: weights, "epoch": 3, "optimizer": {}} if wrapper_key else weights, tmp_path / "a.pt")
    start_from(network, tmp_path / "a.pt")
    torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("content", [{"epoch": 3}, [1, 2], torch.zeros(2)])
def test_file_without_state_dictionary_is_rejected(tmp_path, content):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"a\.pt: contains no state dictionary"):
        start_from(create_network(), tmp_path / "a.pt")
