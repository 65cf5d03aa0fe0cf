"""The commands that read what a run has stored."""

from argparse import Namespace


def report(arguments: Namespace) -> int:
    """Write one HTML page on one or more runs, or their figures as CSV."""
    from hs_jax.analysis.report.write import write_report

    print(f"Wrote {write_report(arguments.workdirs, arguments.out)}")
    return 0
