"""Self-contained pages."""

import itertools
from pathlib import Path
from typing import Any

import jinja2

from loadmaster.plans import Plan
from loadmaster.report import wording


def render(template: str, **values: Any) -> str:
    # Escaping is on, since the names of models, scripts and layers are the user's text.
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("pages"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(words=wording, **values)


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
