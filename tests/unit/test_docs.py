"""The reference says what the code has, and every link leads somewhere."""

import re
from urllib.parse import unquote

import pytest
import typer
import yaml
from pydantic_core import to_jsonable_python

from deployments.backends import BACKENDS
from deployments.config import INHERITED, OWN, GraphConfig, PoolConfig, RecordingConfig, load
from rollgraph.cli import app
from tests.support.docs import DOCS, PAGES, ROOT

REFERENCE = DOCS / "reference"
COMMANDS = typer.main.get_command(app).commands
LINKED = [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def sections(name):
    """The text under each second-level heading of a page of the reference."""
    _, *parts = re.split(r"^## (.+)$", prose(REFERENCE / name), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def rows(text, first_heading):
    """The cells of each row, in the tables whose first column has this heading."""
    tables = re.findall(rf"^\| {first_heading} \|.*\n\|-.*\n((?:\|.*\n)+)", text, re.M)
    lines = "".join(tables).splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def names(cell):
    return re.findall(r"`([^`]+)`", cell)


def documented(text, first_heading):
    """Each name in the first column, with the default in the second. An empty cell is None."""
    pairs = [
        (name, yaml.safe_load(re.sub(r"`|(?<=\d),(?=\d)", "", default)))
        for first, default, _ in rows(text, first_heading)
        for name in names(first)
    ]
    assert len(dict(pairs)) == len(pairs), "a name has two rows"
    return dict(pairs)


def declared(schema):
    """Each key with its default. That is None if it is empty, or has a table of its own."""

    def shown(default):
        default = to_jsonable_python(default, fallback=lambda required: None)
        if isinstance(default, list):
            return default if default and isinstance(default[0], str) else None
        return default if isinstance(default, str | int | float) else None

    return {
        key: shown(field.get_default(call_default_factory=True))
        for key, field in schema.model_fields.items()
    }


def test_the_tables_of_config_keys():
    page = sections("config.md")
    nested = {
        "Pools": PoolConfig,
        "Images": GraphConfig.model_fields["images"].annotation,
        "Recording": RecordingConfig,
        "Collective": GraphConfig.model_fields["collective"].annotation,
    }
    for title, schema in nested.items():
        assert documented(page.pop(title), "Key") == declared(schema)
    top_level = "".join([*page.values(), prose(REFERENCE / "limits.md")])
    assert documented(top_level, "Key") == declared(GraphConfig)


def test_the_table_of_a_listed_models_keys():
    inherited, own = rows(sections("config.md")["Models"], "Keys of an entry")
    assert set(names(inherited[0])) == {*INHERITED, "idle_s"}
    assert set(names(own[0])) == set(OWN)


@pytest.mark.parametrize("backend", sorted(BACKENDS.keys() - {"vllm"}))  # vLLM's are its own
def test_the_tables_of_engine_options(backend):
    text = sections("backends.md")[backend]
    assert documented(text, "`engine` option") == declared(BACKENDS[backend])


def test_the_tables_of_commands_and_flags():
    described = {
        command: documented(text, "Flag")
        for title, text in sections("cli.md").items()
        for command in title.split(", ")
    }
    assert described == {
        name: {
            flag: None if option.is_flag else option.default
            for option in command.params
            if option.param_type_name == "option"
            for flag in (*option.opts, *option.secondary_opts)
        }
        for name, command in COMMANDS.items()
    }


def test_every_config_in_the_docs_is_valid():
    texts = [
        text for page in PAGES for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)
    ]
    assert texts
    for text in texts:
        load({"model": "any", **yaml.safe_load(text)})


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = unquote(target).partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", LINKED, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_resolves(page):
    broken = [
        (file, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert {file for file, _ in links(ROOT / "README.md")} >= set(PAGES)


def test_the_map_of_the_source_names_files_that_exist():
    text = (ROOT / "docs" / "contributing.md").read_text()
    paths = re.findall(r"`((?:rollgraph|weights|deployments|graphs|tests)/[\w./]*)`", text)
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / path).exists()] == []
