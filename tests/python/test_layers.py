"""The folders of src/ include one another only as the table in docs/architecture.md allows."""

import re

from conftest import ROOT

ROW = re.compile(r"^\| `([\w/]+)`[^|]*\|[^|]*\|([^|]*)\|$", re.MULTILINE)
INCLUDE = re.compile(r'^#include "([\w/]+)/', re.MULTILINE)
PUBLIC_HEADERS = "graphshard"
OP_COMPARISON = re.compile(r'\bis\("|\bop(?:\(\))?(?: [!=]= "|\.(?:starts_with|ends_with|find)\(")')
MOST_OP_COMPARISONS = 680


def layers():
    """What each folder may use: itself, those that its row names, and what they may use."""
    table = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    allowed = {}
    for folder, cell in ROW.findall(table):
        named = list(allowed) if cell.strip() == "all above" else re.findall(r"[\w/]+", cell)
        allowed[folder] = {folder}.union(*(allowed[name] for name in named))
    return allowed


def layer_of(folder, allowed):
    """A folder without a row of its own belongs to the one around it."""
    return (
        folder
        if folder in allowed or "/" not in folder
        else layer_of(folder.rpartition("/")[0], allowed)
    )


def sources():
    paths = sorted(p for p in (ROOT / "src").rglob("*.*") if p.suffix in (".h", ".cc"))
    return {path: path.parent.relative_to(ROOT / "src").as_posix() for path in paths}


def test_no_file_includes_what_its_layer_may_not_use():
    allowed = layers()
    includes = [
        (layer_of(folder, allowed), path, layer_of(used, allowed))
        for path, folder in sources().items()
        for used in INCLUDE.findall(path.read_text())
    ]
    assert {folder for folder, _, _ in includes} == allowed.keys()
    strays = [
        f"{path.relative_to(ROOT)} includes {used}/"
        for folder, path, used in includes
        if used not in allowed[folder] and used != PUBLIC_HEADERS
    ]
    assert not strays


def test_few_ops_are_named_outside_their_tables():
    """A pass asks an op's row for a trait; only a pattern names an op. Lower this as they go."""
    # The last of these names only StableHLO's ops.
    tables = ("ops", "ops/stablehlo", "stablehlo")
    texts = [path.read_text() for path, folder in sources().items() if folder not in tables]
    named = [comparison for text in texts for comparison in OP_COMPARISON.findall(text)]
    assert 0 < len(named) <= MOST_OP_COMPARISONS
