"""Self-contained pages."""

import hashlib
import itertools
import re
from pathlib import Path
from typing import Any

import jinja2

from loadmaster.config.plan import Plan
from loadmaster.report import wording

_DOCTYPE = "<!doctype html>\n"
_SEALED = re.compile(rf"{_DOCTYPE}<!-- Written by loadmaster\. sha256 (\w+) -->\n(.*)", re.DOTALL)
_FIRST_RELEASE = re.compile(
    rf'{_DOCTYPE}<html lang="en">\n<head>\n[^\n]*\n[^\n]*\n<title>(Plan for|Rehearsal of) [^\n]*\n<style>\n'
    r"  :root { color-scheme: light dark; --faint: #8883;"
)


def render(template: str, **values: Any) -> str:
    # Escaping is on, since the names of models, scripts and layers are the user's text.
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("pages"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    body = environment.get_template(template).render(words=wording, **values).removeprefix(_DOCTYPE)
    return f"{_DOCTYPE}<!-- Written by loadmaster. sha256 {_digest(body)} -->\n{body}"


def is_our_page(text: str) -> bool:
    """Say whether `text` is a page as `render` wrote it. Each carries its own digest; the first release's did not."""
    sealed = _SEALED.fullmatch(text)
    return sealed[1] == _digest(sealed[2]) if sealed else bool(_FIRST_RELEASE.match(text))


def _digest(body: str) -> str:
    return hashlib.sha256("".join(body.split()).encode(errors="replace")).hexdigest()  # Line ends may have changed.


def render_plan(plan: Plan) -> str:
    rows = wording.rows(plan)
    return render(
        "plan.html",
        plan=plan,
        rows=rows,
        parts=list(plan.devices[0].breakdown),
        scale=max(max(row.device.capacity_bytes, row.device.peak_total_bytes) for row in rows),
        fullest=max(plan.devices, key=lambda device: device.peak_total_bytes),
        top=max(sum(moment[1:]) for moment in plan.timeline),
        phases=[(phase, len(list(run))) for phase, run in itertools.groupby(moment[0] for moment in plan.timeline)],
    )
