"""Where a rank's messages begin."""

import logging

import pytest
from tqdm import tqdm

from greentrain.training import log


@pytest.mark.parametrize("say", [log.warn, log.inform])
def test_a_message_does_not_share_the_line_of_a_progress_bar(say, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("greentrain"), "propagate", False)  # past pytest's own
    with tqdm(total=2):
        say("during")
    say("after")
    lines = capsys.readouterr().err.split("\n")
    assert (lines[1], lines[3:]) == ("greentrain: during", ["greentrain: after", ""])
