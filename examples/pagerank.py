"""Ranks the pages of a generated web, and checks the ranks against the same iteration in SciPy.

The links are an argument, so the one program ranks the web again after it has grown.
"""

import sys

import numpy as np
import scipy.sparse as sp

import tilewright as tw

PAGES, DAMPING, TOLERANCE = 50_000, 0.85, 1e-10


def web(random, count):
    """Entry (i, j) counts the links from page i to page j. A few pages get most of them."""
    sources, targets = random.integers(PAGES, size=count), (PAGES * random.random(count) ** 3).astype(int)
    return sp.coo_array((np.ones(count), (sources, random.permutation(PAGES)[targets])), (PAGES, PAGES)).tocsr()


def surf(links, ranks):
    """One step of the random surfer, who jumps anywhere from a page with no links."""
    degrees = links.sum(axis=1)
    followed = DAMPING * (links.T @ (ranks / degrees.clip(1)))
    return followed + (1 - followed.sum()) / PAGES


def converge(step, links):
    ranks, change = np.full(PAGES, 1 / PAGES), 1
    while change > TOLERANCE:
        ranks, before = step(links, ranks), ranks
        change = np.abs(ranks - before).sum()
    return ranks


def main():
    random, worst = np.random.default_rng(0), 0
    links = web(random, 4 * PAGES)
    program = tw.compile(surf, (links, np.zeros(PAGES)))
    for each in links, links + web(random, 6 * PAGES):
        ranks = converge(program, each)
        worst = max(worst, np.abs(ranks - converge(surf, each)).sum())
        leaders = ", ".join(f"page {page} ({ranks[page]:.2%})" for page in np.argsort(-ranks)[:3])
        print(f"{each.nnz:,} links: {leaders}")
    print(f"difference: {worst:.1e} from SciPy's ranks")
    return 0 if worst <= 1e-8 else "the ranks differ"


if __name__ == "__main__":
    sys.exit(main())
