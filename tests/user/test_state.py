"""What counts as replicated, and what a script has forgotten to register."""

import pytest
import torch

from mulligan import user
from mulligan.user.trainer.state import State


def test_an_update_of_a_moving_average_changes_no_private_state():
    model = torch.nn.Linear(2, 2)
    average = torch.optim.swa_utils.AveragedModel(model)
    state = State([model, average], [])
    average.update_parameters(model)
    assert any(tensor is average.n_averaged for tensor in state.replicated().tensors)
    assert not any(tensor is average.n_averaged for tensor in state.private().tensors)


@pytest.mark.parametrize("registered", ["itself", "inside another", "not"])
def test_an_optimizer_that_is_not_registered_is_named(registered, capfd):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())

    class Holder:
        state_dict, load_state_dict = optimizer.state_dict, optimizer.load_state_dict

    state = State([model, *{"itself": [optimizer], "inside another": [Holder()], "not": []}[registered]], [])
    model(torch.ones(2)).sum().backward()
    with state.checking_optimizers():
        optimizer.step()
    assert ("(Adam) that is not registered" in capfd.readouterr().err) == (registered == "not")


def test_register_takes_lists():
    with pytest.raises(TypeError, match="takes lists"):
        user.register(replicated=torch.nn.Linear(2, 2))
