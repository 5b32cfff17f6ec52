"""The environment variables of a trial, and so of the processes that it is forked from."""

import os

from ..protocol.orders import ServerSettings

_ALWAYS = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # torch.cuda.is_available() then leaves CUDA alone
    "PYTHONUNBUFFERED": "1",  # what a trial printed is in the log even if it crashes
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    "HF_DEACTIVATE_ASYNC_LOAD": "1",  # loading from threads orders the allocations by chance
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # or macOS aborts a fork as it first uses a system framework
}


def environment(settings: ServerSettings, gpu: str | None = None) -> dict[str, str]:
    """This process's variables, changed for such a trial. `gpu` replaces CUDA_VISIBLE_DEVICES, if it runs on one."""
    env = _ALWAYS | {name: value for name, value in os.environ.items() if name != "RAY_AUTH_TOKEN"}
    # torch would let MKL's setting win over the user's.
    env["MKL_NUM_THREADS"] = env["OMP_NUM_THREADS"] = settings.variables.get("OMP_NUM_THREADS", str(settings.threads))
    if settings.capability is None:
        env["CUDA_VISIBLE_DEVICES"] = ""
    elif gpu is not None:
        env["CUDA_VISIBLE_DEVICES"] = gpu
    return env | settings.variables
