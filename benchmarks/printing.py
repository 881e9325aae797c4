"""Prints Markdown tables, a row at a time."""


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*headings):
    row(*headings)
    row(*["---"] * len(headings))
