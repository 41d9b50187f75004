"""The text of `Pool.explain`."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._plan import Plan


def explanation(head: str, plans: Mapping[str, "Plan"], language: str | None) -> str:
    """What each plan runs, then why other schedules declined, then any code in `language`."""
    summaries, reasons, listings = [head], [], []
    for title, plan in plans.items():
        if len(plans) == 1:
            summaries.append(str(plan))
        else:
            summaries += [f"{title}:", textwrap.indent(str(plan), "  ")]
        for number, step in enumerate(plan.steps, 1):
            name = f"pass {number}" if len(plans) == 1 else f"{title} pass {number}"
            if step.declined:
                reasons.append(f"Schedules that were asked first for {name}:")
                reasons += [f"  {other} declined: {why}" for other, why in step.declined.items()]
            if language:
                listings.append(f"The code of {name}:\n{step.code(plan.device, language)}")
    return "\n\n".join(filter(None, ["\n".join(summaries), "\n".join(reasons), *listings]))
