"""Counts words with one-sided calls: mpirun -np 4 python python/examples/one_sided.py

Rank 0 has a text. The ranks take its pages in turn, each as fast as it can, and add their words to
a table that is spread over all of them. No rank ever waits for another to ask.
"""

import numpy as np
import rlx

PAGES, WORDS_ON_A_PAGE, VOCABULARY = 64, 1000, 5000


def count_words(comm: rlx.Communicator) -> None:
    # All ranks allocate symmetric memory together. Only rank 0 uses its part of the first two.
    text = np.asarray(comm.empty((PAGES, WORDS_ON_A_PAGE), np.int64))
    next_page = np.asarray(comm.empty(1, np.int64))
    pages_read = np.asarray(comm.empty(comm.size, np.int64))
    is_done = np.asarray(comm.empty(comm.size, np.uint64))
    table = comm.distributed_array(VOCABULARY, np.int64, layout="cyclic")
    box = comm.mailbox()
    text[:] = np.random.default_rng(comm.rank).zipf(1.5, text.shape) % VOCABULARY
    next_page[:] = is_done[:] = 0
    comm.barrier()

    words, ones = np.empty(WORDS_ON_A_PAGE, np.int64), np.ones(WORDS_ON_A_PAGE, np.int64)
    mine = []
    while (page := comm.atomic(next_page, 1, peer=0)) < PAGES:
        comm.get(words, text[page], peer=0)
        table.update(words, ones)
        mine.append(page)
    comm.flush()

    # Whoever sees the signal sees the put, and after the flush also the updates.
    own = slice(comm.rank, comm.rank + 1)
    comm.put_signal(pages_read[own], np.array([len(mine)]), is_done[own], 1, peer=0)
    box.send(np.array(mine, np.int64), peer=0)

    if comm.rank == 0:
        for rank in range(comm.size):
            comm.wait_signal(is_done[rank : rank + 1], 1)
        pages = [np.frombuffer(box.recv()[0], np.int64) for _ in range(comm.size)]
        counts = np.empty(VOCABULARY, np.int64)
        table.get(counts, 0)
        is_right = (
            sorted(np.concatenate(pages)) == list(range(PAGES))
            and pages_read.sum() == PAGES
            and np.array_equal(counts, np.bincount(text.ravel(), minlength=VOCABULARY))
        )
        print(f"{counts.sum()} words, {'right' if is_right else 'WRONG'}; pages: {pages_read}")
    comm.barrier()


if __name__ == "__main__":
    with rlx.Communicator.from_env() as world:
        count_words(world)
