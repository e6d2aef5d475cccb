"""Tagged and active messages."""

import mmap
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rlx
from ranks import interrupted, on_communicators, on_one_node_and_two


@on_one_node_and_two(2)
def test_tagged_messages_match_by_sender_and_tag(comm):
    box, peer = comm.mailbox(), 1 - comm.rank
    assert box.probe() is None
    with pytest.raises(TimeoutError):
        box.recv(timeout=0.01)
    with interrupted():
        box.recv()
    comm.barrier()

    large = np.arange(1 << 18) + comm.rank
    box.send(b"", peer)
    box.send(large, peer, tag=5)
    box.send(pickle.dumps({"from": comm.rank}), peer, 7)
    data, sender, tag = box.recv(tag=7)
    assert (pickle.loads(data), sender, tag) == ({"from": peer}, peer, 7)
    assert box.probe(peer, 5) == (large.nbytes, peer, 5)
    assert box.recv(peer) == (b"", peer, 0)
    assert box.recv()[0] == (large - comm.rank + peer).tobytes()
    box.close()
    with pytest.raises(ValueError, match="closed"):
        box.send(b"", peer)


@on_communicators(2)
def test_threads_receive_each_message_once(comm):
    box, got = comm.mailbox(), []
    if comm.rank == 0:
        for length in range(300):
            box.send(bytes(length), 1)
        return

    def receive():
        got.extend([len(box.recv(0)[0]) for _ in range(100)])

    threads = [threading.Thread(target=receive) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(got) == list(range(300))
    with pytest.raises(rlx.Error, match="rank 0"):
        box.recv(0)


@on_communicators(2)
def test_closing_the_communicator_ends_a_receive_on_another_thread(comm):
    with comm.split(0) as part, ThreadPoolExecutor() as pool:
        box = part.mailbox()
        if comm.rank == 0:
            receive = pool.submit(box.recv)
            with pytest.raises(TimeoutError):
                box.recv(timeout=0.1)
            part.close()
            assert "closed" in str(receive.exception())
        comm.barrier()


@on_one_node_and_two(2)
def test_active_messages_run_handlers_and_replies(comm):
    peer, replies, raised = 1 - comm.rank, [], []
    sys.unraisablehook = lambda failure: raised.append(str(failure.exc_value))
    box = comm.mailbox(
        [
            lambda data, sender: (1, data.upper()),
            lambda data, sender: replies.append((data, sender)),
            lambda data, sender: 1 / 0,
            lambda data, sender: comm.barrier(),
        ]
    )
    box.send_active(0, b"abc", None)
    comm.flush()
    assert sorted(replies) == [(b"ABC", 0), (b"ABC", 1)]
    box.send_active(2, b"", peer)
    box.send_active(3, b"", peer)
    with pytest.raises(ValueError, match="handler is 4"):
        box.send_active(4, b"", peer)
    with pytest.raises(ValueError, match="at most 4294967292"):
        box.send_active(0, mmap.mmap(-1, 4 << 30, prot=mmap.PROT_READ), peer)
    box.send_active(0, b"long" * 100_000, peer)
    comm.flush()
    assert replies[2:] == [(b"LONG" * 100_000, peer)]
    box.close()
    assert raised[0] == "division by zero" and "handler" in raised[1]
