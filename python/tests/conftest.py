import pytest


@pytest.fixture
def any_size(monkeypatch):
    """Sends calls to the kernels even where PyTorch would be faster, so that tests can be small."""
    from lowprec.torch import _attention, _convolution, _kernels, _norms, _pointwise, _products

    for module in _attention, _convolution, _norms, _pointwise, _products:
        for name in vars(module):
            if name.startswith("_MIN_") or name == "HAS_AMX":
                monkeypatch.setattr(module, name, 0)
    for name in "linear_takes_integers", "conv2d_takes_integers":
        monkeypatch.setattr(_kernels, name, lambda *_: True)
