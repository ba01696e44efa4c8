"""What the compiler says of a model: text for people, and the fields of `--json` for programs."""

import html
import json
from collections.abc import Sequence
from typing import Any

from graphshard.console import printable

MOST_ROWS = 40


class Summary:
    """Prints as the command's text. Each field of the command's JSON is an attribute."""

    def __init__(self, json_text: str, text: str | None = None) -> None:
        self._json = json_text
        self._text = (json_text if text is None else text).rstrip()
        self.__dict__.update(json.loads(json_text))

    def __getattr__(self, name: str) -> Any:
        fields = ", ".join(field for field in self.__dict__ if not field.startswith("_"))
        raise AttributeError(f"the summary has no field '{name}', only {fields}")

    def __getitem__(self, name: str) -> Any:
        return self.__dict__[name]

    def __repr__(self) -> str:
        return self._text

    def to_json(self) -> str:
        return self._json


class Plan(Summary):
    """How a model is split. Prints as a table, and shows the report in a notebook."""

    def __init__(self, json_text: str, text: str, page: str) -> None:
        # What the command says of its folder and of how to load that does not apply here.
        lines = text.partition("To load it:")[0].splitlines()[1:]
        super().__init__(json_text, "\n".join(x for x in lines if "object graph" not in x))
        self._page = page
        heading = f"Mesh {self.mesh}, {len(self.devices)} device(s)"
        heading += f", but {printable(self.unsplit)}" if self.unsplit else ""
        self._text = "\n".join([heading, *self._variable_table(), self._text])

    def to_html(self) -> str:
        """The page that `report=` writes."""
        return self._page

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and scripts cannot touch the notebook's.
        return (
            '<iframe sandbox="allow-scripts" style="width:100%;height:40em;border:0" '
            f'title="graphshard plan" srcdoc="{html.escape(self._page)}"></iframe>'
        )

    def _variable_table(self) -> list[str]:
        if not self.variables:
            return []
        largest = sorted(self.variables, key=lambda variable: -variable["bytes"])[:MOST_ROWS]
        rows = [
            (printable(v["name"]), v["shape"], printable(v["layout"]), f"{v['bytes']:,}")
            for v in largest
        ]
        table: list[Sequence[str]] = [("Variable", "Shape", "Layout", "Bytes"), *rows]
        if self.pipeline:
            stages = ["Stage", *(str(v.get("stage", "all")) for v in largest)]
            table = [(*row[:-1], s, row[-1]) for row, s in zip(table, stages, strict=True)]
        lines = table_lines(table)
        if others := len(self.variables) - len(rows):
            lines.append(f"and {others} more, none larger; .variables lists all")
        return ["", *lines, ""]


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    """The last column holds numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]
