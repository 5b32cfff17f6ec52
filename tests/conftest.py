import os
import signal
import tempfile
from functools import cache

import pytest
from huggingface_hub import constants as hub_settings
from huggingface_hub import get_session
from hypothesis import settings

from orchestrator.clusters import offline
from orchestrator.machine import hardware

# Before anything can import Ray: its defaults contact outside addresses.
offline.prepare(loopback=True)
os.environ.pop("RAY_ADDRESS", None)
# Tests run side by side, and OpenMP's waiting threads would spin against each other.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["COLUMNS"] = "80"
# A machine may set a timeout so large that it overflows in the HTTP client.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "60"
# A developer's own calibration would change the predicted times.
os.environ["XDG_CONFIG_HOME"] = (_config := tempfile.TemporaryDirectory()).name
# Under nohup, commands would inherit the ignored signal. A handler ignores it too, and is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@cache
def _hub_answers():
    """One request, because a download would go on trying for 23 s."""
    try:
        config = f"{hub_settings.ENDPOINT}/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/config.json"
        return get_session().head(config, follow_redirects=True, timeout=20).is_success
    except Exception:  # its HTTP library differs between versions
        return False


@pytest.fixture(autouse=True)
def _outside_world(request, monkeypatch):
    """Only tests marked `gpu` see a GPU, and only those marked `hub` may reach the hub."""
    if request.node.get_closest_marker("gpu"):
        if why := hardware.look().why_no_cuda:
            pytest.skip(why)
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(hub_settings, "HF_HUB_OFFLINE", True)  # it read the variable as it was imported
    elif not _hub_answers():
        pytest.skip("the hub cannot be reached")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
