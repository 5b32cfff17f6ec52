"""What the studies' tests share."""

from support import trial_of

from orchestrator.sweep.locate import presets

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOY = str(presets()["toy-llama"])


def run_task(name, status="ok", **params):
    outcome = trial_of(name, **{"warmup": 0, "steps": 1} | params)
    assert outcome.status == status, outcome.log.decode()
    return outcome


def series(outcome, name):
    return {step: value for logged, step, value in outcome.series if logged == name}
