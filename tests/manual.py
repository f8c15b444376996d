"""Takes commands from the manual, so that the tests run what readers are told to run."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def code_blocks(page: str, heading: str) -> list[str]:
    """The fenced blocks between a heading and the next one."""
    blocks, current = [], ""
    # Prose and code alternate, and a `#` starts a heading only in prose.
    for index, part in enumerate((DOCS / page).read_text().split("```")):
        if index % 2 == 0:
            headings = [line.lstrip("# ") for line in part.splitlines() if line.startswith("#")]
            current = headings[-1] if headings else current
        elif current == heading:
            blocks.append(part.split("\n", 1)[1])
    assert blocks, f"{page} has no code under {heading!r}"
    return blocks


def write_table(page: Path, name: str, rows: list[str]) -> None:
    """Replaces what is between the comments `name` and `/name`."""
    before, _, after = re.split(f"<!-- /?{name} -->\n", page.read_text())
    page.write_text(
        "".join([before, f"<!-- {name} -->\n", *(f"{row}\n" for row in rows), f"<!-- /{name} -->\n", after])
    )
