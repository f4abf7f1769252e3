import pytest
import yaml

from tests.unit.report.ledgers import write_full_run
from tests.unit.report.test_formats import report, run


@pytest.fixture
def full(tmp_path):
    return write_full_run(tmp_path / "full")


@pytest.mark.parametrize(
    ("before", "kept"),
    [
        ("# Model\n", {}),
        ("---\n---\n# Model\n", {}),
        ("\ufeff---\r\nlicense: mit\r\n---\r\n# Model\n", {"license": "mit"}),
        ("---\nco2_eq_emissions: 5\ntags:\n- a\n---\n# Model\n", {"tags": ["a"]}),
        (
            "---\nco2_eq_emissions:\n    emissions: 1\n\n    source: >\n      old\n      text\n"
            "    training_type: fine-tuning\n# a comment\nlicense: mit\n---\n# Model\n",
            {"license": "mit"},
        ),
        ("---\rlicense: mit\r---\r# Model\n", {"license": "mit"}),
        ("---\n{}\n---\n# Model\n", {}),
        ("---\n# a comment\n---\n# Model\n", {}),
        ("---\nco2_eq_emissions:\n# a comment\nx: 1\n---\n# Model\n", {"x": 1}),
        ("---\nco2_eq_emissions:\n- 1\n- 2\n# a comment\n---\n# Model\n", {}),
        ("---\nco2_eq_emissions: {training_type: fine-tuning}\n---\n# Model\n", {}),
    ],
    ids=range(11),
)
def test_merging_into_a_model_card(full, tmp_path, before, kept):
    card = tmp_path / "README.md"
    card.write_bytes((before + "---\nco2_eq_emissions: prose").encode())
    run("report", full, "--model-card", card)
    once = card.read_bytes()
    run("report", full, "--model-card", card)
    assert card.read_bytes() == once
    _, front, body = card.read_text().split("---\n", 2)
    metadata = yaml.safe_load(front)
    ours = metadata.pop("co2_eq_emissions")
    assert (metadata, ours["emissions"]) == (kept, 960)
    assert body.strip() == "# Model\n---\nco2_eq_emissions: prose"
    assert ours.get("training_type") == ("fine-tuning" if "fine" in before else None)
    assert ("# a comment" in front) == ("# a comment" in before)


@pytest.mark.parametrize(
    "text",
    [
        "---\nlicense: mit\n",
        "---\n{license: mit}\n---\n",
        "---\ntags: [a\n---\n",
        "---\n- a\n---\n",
        "---\nco2_eq_emissions: &ours {emissions: 1}\ncopy: *ours\n---\n",
        "---\nco2_eq_emissions: &ours\n  emissions: 1\ncopy: *ours\n---\n",
    ],
)
def test_a_card_that_cannot_be_merged_is_left_alone(full, tmp_path, text):
    (tmp_path / "README.md").write_text(text)
    assert "metadata" in run("report", full, "--model-card", "README.md", code=2)
    assert (tmp_path / "README.md").read_text() == text


def test_a_card_named_as_the_output_keeps_its_text(full, tmp_path):
    (tmp_path / "README.md").write_text("# Model\n")
    report(full, "huggingface", "-o", "README.md")
    _, front, body = (tmp_path / "README.md").read_text().split("---\n")
    assert (yaml.safe_load(front)["co2_eq_emissions"]["emissions"], body) == (960, "\n# Model\n")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_byte_of_the_card_but_our_values_stays(full, tmp_path, newline):
    def card(emissions, source):
        text = (
            "\ufeff---\n"
            "# Written in the café\n"
            'license:   "mit"  # for now\n'
            "language: [no, 'en']\n"
            "model-index:\n    -   name: ~\n"
            "co2_eq_emissions:  # ours\n"
            "   hardware_used: 4 x NVIDIA H100 n1 on 2 nodes\n"
            "   # about the next\n"
            f"   emissions: {emissions}  # grams\n"
            f"   source: {source}\n"
            "\n"
            "   geographical_location: n1\n"
            "   auditor: 'a friend'\n"
            "gated: True\n"
            "---\n"
        )
        return text.replace("\n", newline).encode() + b"Caf\xe9, and a lone\nline feed"

    (tmp_path / "README.md").write_bytes(card(1, ">\n      an old\n      text"))
    run("report", full, "--model-card", "README.md")
    source = yaml.safe_load(report(full, "huggingface"))["co2_eq_emissions"]["source"]
    assert (tmp_path / "README.md").read_bytes() == card(960.0, f"'{source}'")
