"""The CUDA device on real hardware: `make test-gpu`."""

import math
import os

import pytest
import torch

from kaudit.auditor.compare import harness
from kaudit.auditor.devices.cuda import CudaDevice
from kaudit.auditor.options import Options

SHARE_THE_CARD = "PYTEST_XDIST_WORKER" in os.environ


@pytest.fixture(scope="session")
def context(_own_environment):
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    with harness.open_context(Options(quick=True, device="cuda")) as opened:
        opened.device.pool_bytes = 512 << 20
        yield opened


@pytest.fixture(autouse=True)
def _card(context, monkeypatch):
    """Tests that run side by side keep the card busy for each other."""
    if SHARE_THE_CARD:
        monkeypatch.setattr(CudaDevice, "is_idle", lambda device: True)
        monkeypatch.setattr(CudaDevice, "writing_slack", math.inf)


@pytest.fixture
def idle_card():
    if SHARE_THE_CARD:
        pytest.skip("needs the card to itself")
