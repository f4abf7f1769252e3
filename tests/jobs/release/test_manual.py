"""The manual's samples run, and its links lead somewhere."""

import ast
import builtins
import re
import shlex
import shutil
import socket
import subprocess
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
import torch
import yaml
from click.testing import CliRunner

from greentrain import Monitor, load_run
from greentrain.cli.main import main
from greentrain.cli.options import settings_from
from greentrain.ledger.attempts import read_history
from greentrain.settings import Settings
from greentrain_exporters.metrics.catalog import METRICS
from tests.tools import ROOT, need_program

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TRAINERS = ROOT / "docs/guides/trainers.md"  # its Python runs in tests/jobs/integrations
FRAMEWORKS = sorted(ROOT.glob("docs/guides/frameworks/*.md"))  # and so does theirs


def samples(language, pages=PAGES):
    pattern = re.compile(rf"```(?:{language})\n(.*?)```", re.DOTALL)
    return [(page.stem, code) for page in pages for code in pattern.findall(page.read_text())]


def commands(pages=PAGES):
    """The arguments of each greentrain command in the manual's shell samples."""
    for _, code in samples("sh|console", pages):
        start = r"\$ " if code.startswith("$ ") else "(?:srun .*?)?"  # the rest is output
        for line in code.replace("\\\n", " ").splitlines():
            if match := re.match(rf"{start}greentrain (.*)", line):
                yield shlex.split(match[1].partition(" | ")[0], comments=True)


@pytest.mark.parametrize(
    ("page", "code"),
    samples("python", sorted({*PAGES} - {TRAINERS, *FRAMEWORKS})),
    ids=lambda text: text[:12],
)
def test_a_sample_runs(page, code):
    if "load_run" in code:
        with Monitor(run_dir="runs/gpt") as monitor:
            monitor.step()
    model = torch.nn.Linear(4, 1)
    names = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.0),
        "loader": [torch.ones(2, 4)] * 200,
        "train_step": lambda batch: model(batch).sum(),
        "evaluate": lambda model: None,
        "save_checkpoint": pytest.fail,
        "turn_fp4_on": pytest.fail,
        "turn_fp4_off": pytest.fail,
    }

    exec(code, names)

    if "in loader" in code:
        run = load_run(names["monitor"].run_dir)
        assert (run.status, run.steps) == ("completed", 200)
    if "open_exporter" in code:
        with socket.socket(type=socket.SOCK_DGRAM) as server:
            server.bind(("127.0.0.1", 0))
            exporter = names["open_exporter"](SimpleNamespace(statsd=server.getsockname()[1]), None)
            exporter.publish(read_history(ROOT / "tests/fixtures/format-1").lead)
            exporter.close()
            assert server.recv(99) == b"greentrain.joules:2819|g"


def test_a_sample_leaves_only_the_users_own_objects_undefined():
    """Also on the lines that run only at a stop. Megatron-LM's is checked in a host of its own."""
    own = {"model", "module", "optimizer", "engine", "fabric", "accelerator", "args"}
    own |= {"data", "dataset", "loader", "train_step", "loss_of", "save_checkpoint"}
    own |= {"evaluate", "turn_fp4_on", "turn_fp4_off"}
    own |= {"tokenizer", "make_model"}
    for page, code in samples("python"):
        used, bound = set(), set(vars(builtins))
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Name):
                (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
            else:
                bound.update(getattr(node, field, None) for field in ("name", "asname", "arg"))
        bound |= {name.partition(".")[0] for name in bound if name}  # as `import ray.train` does
        assert used - bound <= own or "Megatron-LM" in code, page


def test_each_trainers_sample_has_its_check():
    checks = "".join(
        path.read_text() for path in ROOT.glob("tests/jobs/integrations/checks/in_*.py")
    )
    sections = re.split("^## ", TRAINERS.read_text(), flags=re.MULTILINE)
    wanted = [text.split("\n")[0] for text in sections for _ in range(text.count("```python"))]
    assert sorted(re.findall(r'(?<!page)_sample\(\s*"([^"]+)"', checks)) == sorted(wanted)
    for page in FRAMEWORKS:
        assert len(samples("python", [page])) == 1 and f'page_sample("{page.stem}"' in checks


@pytest.mark.parametrize("arguments", list(commands()), ids=lambda arguments: arguments[0])
def test_a_command_runs_or_at_least_has_valid_flags(arguments):
    """`plan`, `simulate` and the tutorial have their own tests. The rest need a cluster."""
    for name in ("gpt", "gpt2", "bert"):
        shutil.copytree(ROOT / "tests/fixtures/format-1", f"runs/{name}")
    for name in ("DE_2024_hourly.csv", "US-CAL-CISO_2024_hourly.csv", "sweep.csv"):
        Path(name).write_text(dict(samples("csv"))["input-files"])
    arguments = [word.replace("$GREENTRAIN_RUN_DIR", "runs/gpt") for word in arguments]
    if "emissions.csv" in arguments:
        CliRunner().invoke(main, "report runs/gpt --format codecarbon -o emissions.csv")

    if arguments[0] in ("report", "compare", "top", "restore") or "openmetrics" in arguments:
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 0, result.output
        return
    command = main
    while isinstance(command, click.Group):
        command, arguments = command.get_command(None, arguments[0]), arguments[1:]
    flags = command.make_context("greentrain", arguments).params
    settings_from(
        {name: flags[name] for name in flags.keys() & {item.name for item in fields(Settings)}}
    )


def test_the_sample_files_are_read():
    files = dict(samples("toml"))
    Path("ours.toml").write_text(files.pop("sites"))
    assert Monitor(site="ours.toml").settings.pue == 1.25
    Path("prices.csv").write_text(dict(samples("csv"))["clean-hours"])
    for text in files.values():
        Path("greentrain.toml").write_text(text)
        with Monitor() as monitor:
            assert monitor.settings.given


def test_prometheus_accepts_the_sample_job_and_queries():
    promtool, queries = need_program("promtool"), dict(samples("promql"))["prometheus"]
    rules = [{"record": f"sample{n}", "expr": text} for n, text in enumerate(queries.split("\n\n"))]
    Path("rules.yml").write_text(yaml.safe_dump({"groups": [{"name": "manual", "rules": rules}]}))
    jobs = yaml.safe_load(dict(samples("yaml"))["prometheus"])
    config = {"rule_files": ["rules.yml"], "scrape_configs": jobs}
    Path("prometheus.yml").write_text(yaml.safe_dump(config))

    subprocess.run([promtool, "check", "config", "prometheus.yml"], check=True)

    assert set(re.findall(r"greentrain_\w+", queries)) <= {metric.name for metric in METRICS}


def test_every_path_that_the_manual_names_exists():
    manual = "\n".join(page.read_text() for page in PAGES)
    folders = "benchmarks|dashboards|docs|examples|greentrain/data|tests"
    named = set(re.findall(rf"[` ]((?:{folders})/[\w/.-]*\w)", manual))
    named |= {
        f"{name.replace('.', '/')}.py" for name in re.findall(r"-m (benchmarks\.[\w.]+)", manual)
    }
    assert len(named) > 20
    assert [name for name in named if not (ROOT / name).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), target


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_help_cuts_no_sentence_and_a_misspelt_command_gets_a_suggestion():
    assert "..." not in CliRunner().invoke(main, "--help").output.partition("Commands:")[2]
    assert "Did you mean 'report'" in CliRunner().invoke(main, "reprot").output


def test_every_command_and_flag_is_documented():
    manual = "\n".join(page.read_text() for page in PAGES)
    commands = {name: main.get_command(None, name) for name in main.list_commands(None)}
    assert [
        name
        for name in commands
        if f"greentrain {name}" not in Path(ROOT, "docs/reference/commands.md").read_text()
    ] == []
    leaves = [
        leaf for one in commands.values() for leaf in getattr(one, "commands", {0: one}).values()
    ]
    options = {
        param.opts[-1]: param.opts + param.secondary_opts
        for leaf in leaves
        for param in leaf.params
        if param.opts[0][0] == "-"
    }
    missing = [
        flag
        for flag, spellings in options.items()
        if not any(
            word in manual or f"`{word.lstrip('-').replace('-', '_')}`" in manual
            for word in spellings
        )
    ]
    assert missing == []
