"""`pytest -m gpu`: the checks of `greentrain doctor --measure`. They change no device setting."""

import json

import pytest

from tests.tools import greentrain

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]


def caps(findings):
    return {gpu["id"]: gpu["cap_watts"] for gpu in findings["gpus"]}


@pytest.fixture(scope="module")
def findings():
    if not json.loads(greentrain("doctor", "--json").stdout)["gpus"]:
        pytest.skip("no GPU was found; see `greentrain doctor`")
    result = greentrain("doctor", "--measure", "--json")
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    "start",
    [
        "meter of",
        "agreement on",
        "timing of",
        "a step by precision, eager",
        "a step by precision, compiled",
        "throughput with greentrain",
        "a budget kept by precision",
        "a budget kept by stopping",
        "a loop that never waits, eager",
        "a loop that never waits, under CUDA graphs",
        "a Transformers run",
    ],
)
def test_check(findings, start):
    checks = [check for check in findings["checks"] if check["name"].startswith(start)]
    texts = [f"{check['name']}: {check['text']}" for check in checks]
    print(*texts, sep="\n")
    if all(check["passed"] is None for check in checks):
        pytest.skip(texts[0] if texts else "it needs torch with support for this GPU")
    assert all(check["passed"] is not False for check in checks), texts


def test_every_cap_is_as_it_was(findings):
    assert caps(json.loads(greentrain("doctor", "--json").stdout)) == caps(findings)
