"""Measurements as lines of Markdown tables."""

FAILED = "**failed**"


def line(*cells):
    return "| " + " | ".join(cells) + " |"


def header(*titles):
    return line(*titles) + "\n" + "|---" * len(titles) + "|"


JOB_HEADER = header("Job", "Ergode", "Rival", "Its figure", "Ratio", "Target", "Answers")
CASE_HEADER = header("Call", "Tiny and usual size", "Rival", "Cold", "Tiny", "Usual", "Ten times", "Peak")


def failure(name):
    return line(name, FAILED)


def ratio_text(ratio):
    """Rounded so that a loss never reads as a tie."""
    return f"{min(ratio, 0.99):.2g}x" if ratio < 1 else f"{ratio:.1f}x" if ratio < 100 else f"{ratio:,.0f}x"


def job_line(row):
    ours = f"{row.ours:.3g} {row.unit}"
    rival = ratio = target = ""
    if row.rival is not None:
        rival, ratio = f"{row.rival:.3g} {row.unit}", f"**{ratio_text(row.rival / row.ours)}**"
    if row.target is not None:
        target = f"{row.target:g}x" + ("" if row.rival / row.ours >= row.target else ", **missed**")
    if row.limit is not None:
        target = f"under {row.limit:g} {row.unit}" + ("" if row.ours <= row.limit else ", **missed**")
    return line(row.job, ours, row.rival_name, rival, ratio, target, row.check)


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{float(f'{1e3 * seconds:.2g}'):g} ms"


def beside(ours, rival):
    if rival is None:
        return duration(ours)
    text = f"{duration(ours)} ({ratio_text(rival / ours)})"
    return text if ours <= rival else f"**{text}**"


def case_line(case, timings):
    return line(
        case.title,
        f"{case.tiny:,} and {case.usual:,} {case.unit}",
        case.rival_name,
        duration(timings.cold),
        *map(beside, timings.ours, timings.rival),
        f"{timings.megabytes:,.0f} MB",
    )
