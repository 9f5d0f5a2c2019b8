"""A plan as one self-contained page."""

import itertools
from pathlib import Path

import jinja2

from loadmaster.layouts.memory import PARTS
from loadmaster.plans import Plan
from loadmaster.report import wording


def render_page(plan: Plan) -> str:
    # Escaping is on, since the names of models, cards and layers are the user's text.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    rows = wording.rows(plan)
    fullest = max(plan.devices, key=lambda device: device.peak_total_bytes)
    phases = [(phase, len(list(run))) for phase, run in itertools.groupby(moment[0] for moment in plan.timeline)]
    return environment.get_template("page.html").render(
        plan=plan,
        words=wording,
        rows=rows,
        parts=PARTS,
        scale=max(max(row.device.capacity_bytes, row.device.peak_total_bytes) for row in rows),
        fullest=fullest,
        top=max(sum(moment[1:]) for moment in plan.timeline),
        phases=phases,
    )
