"""The commands that read what a run has stored."""

from argparse import Namespace


def report(arguments: Namespace) -> int:
    """Write one HTML page on one or more runs, or their figures as CSV. Prints how several runs compare."""
    from hs_jax.analysis.report.write import write_report

    print(f"Wrote {write_report(arguments.workdirs, arguments.out, aloud=True)}")
    return 0


def episodes(arguments: Namespace) -> int:
    """List a run's episodes or SFT's rows, or print one as the model saw it, with the trained tokens marked."""
    from hs_jax.jobs.viewing.filters import Filters
    from hs_jax.jobs.viewing.run import view

    filters = Filters.parse(arguments.step, arguments.task, arguments.harness, arguments.status, arguments.reward)
    source = arguments.source or ""
    view(source, arguments.config, arguments.overrides, filters, arguments.eval, arguments.show, arguments.atif)
    return 0
